//! Our line in a job's `AdminComment`, beside whatever the site has there.
//!
//! The line ends in `[run N]`, so that a later run does not take it for its own. If we requeue the
//! job, it ends in `[run N, requeue M]`, which counts our requeues.

pub const START: &str = "gpu-mode: ";
const RUN: &str = " [run ";
const REQUEUE: &str = ", requeue ";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OurLine {
    /// As the user is told it, from `gpu-mode: ` on.
    pub message: String,
    /// Counted from 1. The first release wrote none, which reads as 0.
    pub run: u32,
    /// 0 if the job was not requeued after this run.
    pub requeue: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdminComment {
    pub sites_text: String,
    pub ours: Option<OurLine>,
}

/// Returns our line, and what the site has written after it.
fn parse_line(text: &str) -> Option<(OurLine, &str)> {
    let (message, rest) = text.split_once(RUN)?;
    let (numbers, after) = rest.split_once(']')?;
    let (run, requeue) = numbers.split_once(REQUEUE).unwrap_or((numbers, "0"));
    let line = OurLine {
        message: message.to_owned(),
        run: run.parse().ok()?,
        // Version 0.2.0 put one more number after this one.
        requeue: requeue.split(',').next()?.parse().ok()?,
    };
    Some((line, after))
}

/// Where `gpu-mode: NODE: ` starts. The site's own text may mention gpu-mode too.
fn find_line(text: &str) -> Option<usize> {
    let has_node = |start: &usize| {
        let node = text[start + START.len()..].split_once(": ");
        node.is_some_and(|(node, _)| !node.contains(' '))
    };
    text.match_indices(START)
        .map(|(start, _)| start)
        .find(has_node)
}

impl AdminComment {
    pub fn parse(text: &str) -> AdminComment {
        let text = if text == "(null)" { "" } else { text };
        let Some(start) = find_line(text) else {
            return AdminComment {
                sites_text: text.to_owned(),
                ours: None,
            };
        };
        let (before, rest) = text.split_at(start);
        let unnumbered = OurLine {
            message: rest.to_owned(),
            ..OurLine::default()
        };
        let (line, after) = parse_line(rest).unwrap_or((unnumbered, ""));
        let before = before.strip_suffix(' ').unwrap_or(before);
        let after = if before.is_empty() {
            after.trim_start()
        } else {
            after
        };
        AdminComment {
            sites_text: format!("{before}{after}"),
            ours: Some(line),
        }
    }

    /// The whole comment, with this line in place of any earlier one of ours.
    pub fn with(&self, line: &OurLine) -> String {
        let space = if self.sites_text.is_empty() { "" } else { " " };
        let message = line.message.replace(RUN, " (run ");
        let requeue = match line.requeue {
            0 => String::new(),
            number => format!("{REQUEUE}{number}"),
        };
        format!(
            "{}{space}{message}{RUN}{}{requeue}]",
            self.sites_text, line.run
        )
    }

    /// Our line, if it is about this run.
    pub fn line_of(&self, run: u32) -> Option<&OurLine> {
        self.ours.as_ref().filter(|line| line.run == run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(message: &str, run: u32, requeue: u32) -> OurLine {
        OurLine {
            message: message.into(),
            run,
            requeue,
        }
    }

    #[test]
    fn the_sites_text_stays_on_either_side_of_ours() {
        for (comment, sites_text, ours) in [
            ("(null)", "", None),
            ("gpu-mode=p2p", "gpu-mode=p2p", None),
            (
                "gpu-mode: see the wiki: x",
                "gpu-mode: see the wiki: x",
                None,
            ),
            (
                "gpu-mode: ok gpu-mode: n1: no [run 1]",
                "gpu-mode: ok",
                Some(line("gpu-mode: n1: no", 1, 0)),
            ),
            (
                "a gpu-mode: n1: no [run 1]",
                "a",
                Some(line("gpu-mode: n1: no", 1, 0)),
            ),
            (
                "a gpu-mode: n1: no [run 2, requeue 1]; b",
                "a; b",
                Some(line("gpu-mode: n1: no", 2, 1)),
            ),
            (
                "gpu-mode: n1: no [run 1] b",
                "b",
                Some(line("gpu-mode: n1: no", 1, 0)),
            ),
            (
                "a gpu-mode: n1: old",
                "a",
                Some(line("gpu-mode: n1: old", 0, 0)),
            ),
        ] {
            assert_eq!(
                AdminComment::parse(comment),
                AdminComment {
                    sites_text: sites_text.into(),
                    ours
                }
            );
        }
    }

    #[test]
    fn a_line_that_an_earlier_release_wrote_still_counts_its_requeues() {
        let read = AdminComment::parse("gpu-mode: n1: no [run 2, requeue 2, excluded 12]");
        assert_eq!(read.ours, Some(line("gpu-mode: n1: no", 2, 2)));
    }

    #[test]
    fn a_message_cannot_imitate_the_numbers() {
        let written = AdminComment::parse("site").with(&line("gpu-mode: n1: x [run 9] y", 2, 1));
        let read = AdminComment::parse(&written);
        assert_eq!(read.sites_text, "site");
        assert_eq!(read.line_of(2).unwrap().requeue, 1);
    }
}
