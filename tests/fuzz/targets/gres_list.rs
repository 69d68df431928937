//! The output of `slurmd -G` gives every position a file, or is not understood.

#![no_main]

libfuzzer_sys::fuzz_target!(|output: &str| {
    if let Ok(list) = gpu_mode_slurm::slurmd::gres_list::parse(output) {
        assert!(list.files.iter().all(|files| !files.is_empty()));
        assert_eq!(list.files.is_empty(), list.types.is_empty());
    }
});
