//! How the helper ends, which is all that the plugin hears from it: an exit code and one line.

#[derive(Debug, PartialEq, Eq)]
pub enum Exit {
    Done,
    /// The hook succeeds, and has a line: a remark, or for a step with MPS the list of its GPUs.
    Tell(String),
    /// The command was not started by Slurm.
    NoJob,
    /// The only end that fails a prolog or an epilog, and so drains the node.
    NodeFault(String),
    /// The line is for the user, in both of these.
    StepRefused(String),
    StillWaiting(String),
}

impl Exit {
    pub fn code_and_line(&self) -> (u8, &str) {
        match self {
            Exit::Done => (0, ""),
            Exit::Tell(line) => (0, line),
            Exit::NoJob => (2, ""),
            Exit::NodeFault(line) => (3, line),
            Exit::StepRefused(line) => (4, line),
            Exit::StillWaiting(line) => (5, line),
        }
    }

    /// `None` if the helper has not done its work.
    pub fn of(code: i32, line: &str) -> Option<Exit> {
        match (code, line.trim()) {
            (0, "") => Some(Exit::Done),
            (_, "") => None,
            (0, line) => Some(Exit::Tell(line.to_owned())),
            (3, line) => Some(Exit::NodeFault(line.to_owned())),
            (4, line) => Some(Exit::StepRefused(line.to_owned())),
            (5, line) => Some(Exit::StillWaiting(line.to_owned())),
            _ => None,
        }
    }
}
