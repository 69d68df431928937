//! Doctor's reading of a script ends, makes up no text, and finds a plain line after any comment.

#![no_main]

use gpu_mode_admin::doctor::shell;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let variables = shell::Variables::from([("A".to_owned(), text.to_owned())]);
    for command in shell::commands(text) {
        shell::sets_mode(&command);
        for word in &command {
            assert!(shell::expand(word, &variables).len() <= 8192 + word.len() + text.len());
        }
    }
    let commented = format!("#{}\nnvidia-smi -c 3", text.replace('\n', "\n#"));
    assert_eq!(shell::commands(&commented), [["nvidia-smi", "-c", "3"]]);
});
