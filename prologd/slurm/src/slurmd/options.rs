//! The running slurmd's command line, read as its `getopt_long` reads it.

use gpu_mode_core::node::Slurmd;

/// The short options that take a value, in the same word or the next.
const SHORT_WITH_VALUE: &str = "dfLnN";
/// The long options that take a value, from 22.05 to 26.05. The value of a later one reads as a
/// stray word.
const LONG_WITH_VALUE: [&str; 8] = [
    "conf",
    "authinfo",
    "ca-cert-file",
    "conf-server",
    "extra",
    "instance-id",
    "instance-type",
    "parameters",
];

/// Each option by its letter or its full name, with its value if it has one.
#[derive(Debug)]
pub struct Options(Vec<(String, String)>);

/// A long option may be cut short. `conf` is first in the list, since it is also the start of
/// another.
fn full_name(start: &str) -> Option<&'static str> {
    LONG_WITH_VALUE
        .into_iter()
        .find(|name| name.starts_with(start))
}

impl Options {
    pub fn of(slurmd: &Slurmd) -> Options {
        Options::parse(&slurmd.words)
    }

    /// `words` starts with the program's name.
    fn parse(words: &[String]) -> Options {
        let mut options = Options(Vec::new());
        let mut words = words.iter().skip(1).map(String::as_str);
        while let Some(word) = words.next() {
            if word == "--" {
                break;
            } else if let Some(long) = word.strip_prefix("--") {
                options.add_long(long, &mut words);
            } else if let Some(letters) = word.strip_prefix('-') {
                options.add_short(letters, &mut words);
            }
        }
        options
    }

    fn add_long<'a>(&mut self, word: &'a str, rest: &mut impl Iterator<Item = &'a str>) {
        let (start, attached) = match word.split_once('=') {
            Some((start, value)) => (start, Some(value)),
            None => (word, None),
        };
        let Some(name) = full_name(start) else { return };
        let value = attached.or_else(|| rest.next()).unwrap_or_default();
        self.0.push((name.to_owned(), value.to_owned()));
    }

    fn add_short<'a>(&mut self, letters: &'a str, rest: &mut impl Iterator<Item = &'a str>) {
        for (at, letter) in letters.char_indices() {
            let attached = &letters[at + letter.len_utf8()..];
            // The feature of -F is optional, so it can only be attached.
            if letter != 'F' && !SHORT_WITH_VALUE.contains(letter) {
                self.0.push((letter.to_string(), String::new()));
                continue;
            }
            let value = if letter == 'F' || !attached.is_empty() {
                attached
            } else {
                rest.next().unwrap_or_default()
            };
            self.0.push((letter.to_string(), value.to_owned()));
            return;
        }
    }

    /// The last value of an option, which is the one that counts.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .rev()
            .find(|(option, _)| option == name)
            .map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(line: &str) -> Options {
        Options::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn the_node_name_is_found_however_it_is_written() {
        for line in [
            "slurmd -N n1",
            "slurmd -D -Nn1",
            "slurmd -DvN n1",
            "slurmd -N other --systemd -N n1",
            "slurmd -N n1 --extra -Nx --conf-s -Nx -L -Nx -f/Nx -- -Nx",
        ] {
            assert_eq!(options(line).get("N"), Some("n1"), "{line}");
            assert!(
                !options(line).has("conf") && !options(line).has("F"),
                "{line}"
            );
        }
    }

    #[test]
    fn dynamic_nodes_are_told_apart() {
        for line in [
            "slurmd -DZ --conf Gres=gpu:2",
            "slurmd --conf=Gres=gpu:2 -Z",
        ] {
            assert!(options(line).has("Z"));
            assert_eq!(options(line).get("conf"), Some("Gres=gpu:2"));
        }
        let future = options("slurmd -DFNZ -v");
        assert!(future.has("F") && future.has("v") && !future.has("N") && !future.has("Z"));
    }
}
