//! Splits a shell script into its commands, as far as that can be done without running it. These
//! are pure functions.

use std::collections::BTreeMap;

/// Words that can stand before a command.
const LEADERS: [&str; 19] = [
    "if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec", "env", "sudo",
    "nohup", "command", "timeout", "nice", "ionice", "setsid",
];
/// A variable that is made of others can double in length with each line.
const VALUE_LIMIT: usize = 4096;

/// The words of one command, without their quotes.
pub type Command = Vec<String>;

/// The variables whose values are known.
pub type Variables = BTreeMap<String, String>;

#[derive(Default)]
struct Splitter {
    commands: Vec<Command>,
    words: Command,
    word: String,
    quote: Option<char>,
    /// The commands that a `$(` has interrupted, with their last word and its open quote.
    outer: Vec<(Command, String, Option<char>)>,
}

impl Splitter {
    fn end_word(&mut self) {
        if !self.word.is_empty() {
            self.words.push(std::mem::take(&mut self.word));
        }
    }

    fn end_command(&mut self) {
        self.end_word();
        if !self.words.is_empty() {
            self.commands.push(std::mem::take(&mut self.words));
        }
    }

    fn begin_substitution(&mut self) {
        let (words, word) = (
            std::mem::take(&mut self.words),
            std::mem::take(&mut self.word),
        );
        self.outer.push((words, word, self.quote.take()));
    }

    /// What a command prints is not known, unless it only looks a program up.
    fn end_substitution(&mut self) {
        self.end_word();
        let value = match self.words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["which", program] | ["command", "-v", program] | ["type", "-p" | "-P", program] => {
                program.to_owned()
            }
            [
                "dirname",
                "$0" | "${0}" | "$BASH_SOURCE" | "${BASH_SOURCE[0]}",
            ] => "${0%/*}".to_owned(),
            _ => "$(...)".to_owned(),
        };
        self.end_command();
        if let Some((words, word, quote)) = self.outer.pop() {
            (self.words, self.word, self.quote) = (words, word + &value, quote);
        }
    }
}

/// The word that ends the here-document which this line starts.
fn here_document_end(line: &str) -> Option<&str> {
    let (before, after) = line.split_once("<<")?;
    let word = after.trim_start_matches(['-', ' ', '\'', '"', '\\']);
    let end = word
        .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .unwrap_or(word.len());
    let is_one =
        !before.contains('#') && word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    is_one.then_some(&word[..end])
}

/// Their text is not commands, and its quotes need not pair up.
fn without_here_documents(script: &str) -> String {
    let (mut kept, mut skipped, mut end) = (String::new(), String::new(), None);
    for line in script.split_inclusive('\n') {
        match end {
            Some(word) if line.trim() == word => (end, skipped) = (None, String::new()),
            Some(_) => skipped += line,
            None => {
                kept += line;
                end = here_document_end(line);
            }
        }
    }
    // What has no end was no here-document.
    kept + &skipped
}

pub fn commands(script: &str) -> Vec<Command> {
    let script = without_here_documents(script);
    let (mut splitter, mut chars) = (Splitter::default(), script.chars().peekable());
    let mut is_in_backticks = false;
    while let Some(c) = chars.next() {
        match (splitter.quote, c) {
            (Some(quote), _) if c == quote => splitter.quote = None,
            (Some('\''), _) => splitter.word.push(c),
            (_, '\\') => splitter
                .word
                .extend(chars.next().filter(|next| *next != '\n')),
            (_, '$') if chars.next_if_eq(&'(').is_some() => splitter.begin_substitution(),
            (_, '`') => {
                if is_in_backticks {
                    splitter.end_substitution()
                } else {
                    splitter.begin_substitution()
                }
                is_in_backticks = !is_in_backticks;
            }
            (Some(_), _) => splitter.word.push(c),
            (None, '\'' | '"') => splitter.quote = Some(c),
            (None, '#') if splitter.word.is_empty() => {
                while chars.next_if(|next| *next != '\n').is_some() {}
            }
            (None, ')') => splitter.end_substitution(),
            (None, '\n' | ';' | '&' | '|' | '(') => splitter.end_command(),
            (None, ' ' | '\t' | '\r') => splitter.end_word(),
            (None, _) => splitter.word.push(c),
        }
    }
    splitter.end_command();
    if splitter.quote.is_some() {
        // It has swallowed the rest, which so counts as a command that is not known.
        splitter
            .commands
            .push(vec!["$(a quote that is not closed)".to_owned()]);
    }
    splitter
        .commands
        .extend(splitter.outer.into_iter().map(|(words, ..)| words));
    splitter.commands
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The name and the value, if the word is an assignment.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// The value of what follows a `$`, and the text after it.
fn variable<'a>(text: &'a str, known: &'a Variables) -> Option<(&'a str, &'a str)> {
    let Some(braced) = text.strip_prefix('{') else {
        let end = text
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(text.len());
        return Some((known.get(&text[..end])?, &text[end..]));
    };
    let (inside, rest) = braced.split_once('}')?;
    match inside.split_once(":-") {
        Some((name, fallback)) => Some((known.get(name).map_or(fallback, String::as_str), rest)),
        None => Some((known.get(inside)?, rest)),
    }
}

/// Fills in the variables that are known. The others keep their `$`.
pub fn expand(word: &str, known: &Variables) -> String {
    let mut parts = word.split('$');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match variable(part, known).filter(|_| text.len() < VALUE_LIMIT) {
            Some((value, rest)) => text.extend([value, rest]),
            None => text.extend(["$", part]),
        }
    }
    text
}

/// The command from its program on. It is empty if it runs none.
pub fn from_program(command: &[String]) -> &[String] {
    if command.windows(2).any(|pair| pair == ["command", "-v"]) {
        return &[];
    }
    let is_before = |word: &String| {
        LEADERS.contains(&word.as_str())
            || assignment(word).is_some()
            || word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
    };
    let mut rest = command;
    loop {
        rest = match rest {
            // As in `sudo -u root` and `timeout -s KILL`.
            [option, _, after @ ..] if ["-u", "-g", "-s"].contains(&option.as_str()) => after,
            [word, after @ ..] if is_before(word) => after,
            _ => return rest,
        };
    }
}

/// Whether these are the arguments with which `nvidia-smi` sets a compute mode. After a subcommand
/// such as `pmon`, `-c` is a count.
pub fn are_arguments_to_set_mode(arguments: &[String]) -> bool {
    let has_subcommand = arguments
        .first()
        .is_some_and(|word| word.starts_with(char::is_alphabetic));
    let is_flag = |word: &String| {
        let is_short = word
            .strip_prefix("-c")
            .is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_lowercase()));
        is_short || word.starts_with("--compute-mode")
    };
    !has_subcommand && arguments.iter().any(is_flag)
}

/// Whether a command has `nvidia-smi` set a mode, even through another program or as part of a
/// text.
pub fn sets_mode(command: &[String]) -> bool {
    let words = from_program(command);
    if words
        .first()
        .is_some_and(|program| ["echo", "printf", "logger"].contains(&program.as_str()))
    {
        return false;
    }
    let all: Vec<String> = words
        .iter()
        .flat_map(|word| word.split_whitespace())
        .map(str::to_owned)
        .collect();
    let mut places = (0..all.len()).filter(|at| all[*at].ends_with("nvidia-smi"));
    places.any(|at| are_arguments_to_set_mode(&all[at + 1..]))
        || all
            .iter()
            .any(|word| word.contains("nvmlDeviceSetComputeMode"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_sets_a_mode_counts() {
        for (script, expected) in [
            ("nvidia-smi -i 0 -c 3", true),
            ("/usr/bin/nvidia-smi -c3 >/dev/null 2>&1", true),
            ("nvidia-smi \\\n  --compute-mode=DEFAULT", true),
            ("command -v nvidia-smi && nvidia-smi -c 0", true),
            ("out=\"$(timeout 5 nvidia-smi -i $i -c 0)\"", true),
            ("ssh $node 'nvidia-smi -c 0'", true),
            ("os.execute(\"nvidia-smi -c \" .. mode)", true),
            ("nvidia-smi pmon -c 1", false),
            ("nvidia-smi -caa", false),
            ("nvidia-smi -L | grep -c GPU", false),
            ("true # nvidia-smi -c 0", false),
            ("echo 'run nvidia-smi -c 0'", false),
        ] {
            assert_eq!(
                commands(script).iter().any(|command| sets_mode(command)),
                expected,
                "{script}"
            );
        }
    }

    #[test]
    fn known_variables_are_filled_in() {
        let known = Variables::from([("A".to_owned(), "/etc".to_owned())]);
        assert_eq!(
            expand("$A/${A}x/${B:-b}/$B/${A%/*}", &known),
            "/etc//etcx/b/$B/${A%/*}"
        );
    }
}
