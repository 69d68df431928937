//! What `restore` and `reconcile` have done, and how that is shown.

use gpu_mode_core::audit::{Outcome, Record};
use gpu_mode_core::protocol::Report;

use crate::audit::Printer;
use crate::{CommandResult, Output, say, warn};

#[derive(Debug, Default)]
pub struct Repairs {
    pub records: Vec<Record>,
    /// What was done that has no audit record.
    pub remarks: Vec<String>,
    /// What could not be done.
    pub failures: Vec<String>,
}

impl Repairs {
    pub fn add(&mut self, report: Report) {
        self.records.extend(report.records);
        self.failures
            .extend(report.problem.map(|problem| problem.to_string()));
    }

    /// `if_nothing` is said if there is nothing else to say.
    pub fn print(&self, output: Output, if_nothing: &str) -> CommandResult {
        for line in self.remarks.iter().chain(&self.failures) {
            warn(line);
        }
        let mut printer = Printer::new(output);
        for record in &self.records {
            printer.print(record, &record.to_json())?;
        }
        let has_printed = printer.finish()?;
        if !has_printed && !output.json && self.remarks.is_empty() && self.failures.is_empty() {
            say(if_nothing)?;
        }
        Ok(self.failures.is_empty()
            && self
                .records
                .iter()
                .all(|record| record.result == Outcome::Ok))
    }
}
