//! Tests that cannot run: how one says so, the list at the end of a run, and which of them CI
//! accepts.

const EXPECTED: &str = include_str!("../expected-skips");

/// The panic payload of a test that cannot run here.
pub struct Skipped(pub String);

pub fn skip(why: &str) -> ! {
    std::panic::resume_unwind(Box::new(Skipped(why.to_owned())))
}

#[derive(Clone)]
pub struct Skip {
    pub test: String,
    pub why: String,
}

impl Skip {
    /// As it stands in the report and in `expected-skips`.
    fn line(&self) -> String {
        format!("{}: {}", self.test, self.why)
    }
}

pub enum Policy {
    AcceptAny,
    AcceptListed(&'static str),
}

impl Policy {
    pub fn from_environment() -> Policy {
        match std::env::var("CI").as_deref() {
            Ok("true") => Policy::AcceptListed(EXPECTED),
            _ => Policy::AcceptAny,
        }
    }

    pub fn judge(&self, skip: &Skip) -> Result<(), String> {
        match self {
            Policy::AcceptListed(list) if !list.lines().any(|line| line == skip.line()) => {
                Err(format!(
                    "skipped in CI, and tests/e2e/expected-skips lacks the line\n{}",
                    skip.line()
                ))
            }
            _ => Ok(()),
        }
    }
}

pub fn report(skips: &[Skip]) -> String {
    if skips.is_empty() {
        return "No test was skipped.\n".to_owned();
    }
    let mut lines: Vec<String> = skips
        .iter()
        .map(|skip| format!("    {}\n", skip.line()))
        .collect();
    lines.sort();
    format!("Skipped ({}):\n{}", skips.len(), lines.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skipped(test: &str, why: &str) -> Skip {
        Skip {
            test: test.to_owned(),
            why: why.to_owned(),
        }
    }

    #[test]
    fn ci_accepts_a_skip_only_for_its_listed_release_and_reason() {
        let ci = Policy::AcceptListed("# a comment\na::b::22.05: too old\n");
        assert!(ci.judge(&skipped("a::b::22.05", "too old")).is_ok());
        assert!(ci.judge(&skipped("a::b::24.11", "too old")).is_err());
        assert!(ci.judge(&skipped("a::b::22.05", "no cgroup")).is_err());
        assert!(
            Policy::AcceptAny
                .judge(&skipped("a::b::24.11", "no cgroup"))
                .is_ok()
        );
    }

    #[test]
    fn the_report_names_each_skip_or_says_that_there_was_none() {
        assert_eq!(report(&[]), "No test was skipped.\n");
        assert_eq!(
            report(&[skipped("b", "why"), skipped("a", "so")]),
            "Skipped (2):\n    a: so\n    b: why\n"
        );
    }
}
