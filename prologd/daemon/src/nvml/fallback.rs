//! Keeps the hiding of GPUs from costing a job. What fails with GPUs hidden from NVML is tried once
//! more with all in sight.
//!
//! If that works, later sessions start with all in sight. They fall back on hiding in turn, since a
//! GPU that hangs stops every NVML that can see it.

use std::sync::Mutex;

use gpu_mode_core::util::lock;

use super::{Answer, Call, Driver, DriverError, Scan, Sees, Session, Terms, View};

/// What failed with GPUs hidden and then worked with all in sight, if anything has.
pub type HidingFailure = Mutex<Option<String>>;

pub struct WithFallback<'a> {
    session: Box<dyn Session + 'a>,
    /// A session that sees the other way, until it has been tried.
    other: Option<(Sees, Box<dyn Session + 'a>)>,
    hiding_failure: &'a HidingFailure,
}

/// What is wrong with the GPUs of this view. The others do not matter.
fn failure_of_scan(view: &View, scan: &Result<Scan, DriverError>) -> Option<String> {
    let scan = match scan {
        Ok(scan) => scan,
        Err(error) => return Some(error.about("the GPUs").what_happened),
    };
    let mut scan = scan.clone();
    if let View::Only(minors) = view {
        scan.add_vanished(minors.iter().copied().collect());
    }
    let (minor, error) = scan.unlisted.iter().find(|(minor, _)| view.shows(*minor))?;
    Some(error.about_minor(*minor).what_happened)
}

fn failure_of_call(call: &Call, answer: &Answer) -> Option<String> {
    match (call, answer) {
        // It may have another minor number now, and the engine looks for it among all GPUs.
        (_, Err(DriverError::NotFound)) => None,
        (_, Err(error)) => Some(error.about_gpu(call.gpu()).what_happened),
        (Call::Set { gpu, mode }, Ok(reading)) if reading.mode != *mode => {
            Some(format!("{gpu} did not take {mode} mode"))
        }
        (_, Ok(_)) => None,
    }
}

impl<'a> WithFallback<'a> {
    /// Neither session starts NVML before it is used.
    pub fn new(
        driver: &'a dyn Driver,
        terms: Terms,
        hiding_failure: &'a HidingFailure,
    ) -> WithFallback<'a> {
        let (first, second) = match *lock(hiding_failure) {
            None => (Sees::Own, Sees::All),
            Some(_) => (Sees::All, Sees::Own),
        };
        let seeing = |sees| driver.session(Terms { sees, ..terms });
        WithFallback {
            session: seeing(first),
            other: Some((second, seeing(second))),
            hiding_failure,
        }
    }

    /// `None` if it would see just what the session in use has seen.
    fn take_other(&mut self) -> Option<(Sees, Box<dyn Session + 'a>)> {
        let has_hidden = self.session.has_hidden_gpus();
        self.other
            .take_if(|(sees, _)| *sees == Sees::Own || has_hidden)
    }

    fn go_on_with(&mut self, sees: Sees, session: Box<dyn Session + 'a>, failure: String) {
        self.session = session;
        if sees == Sees::All {
            tracing::warn!("NVML now sees all GPUs, because with some hidden {failure}");
        }
        *lock(self.hiding_failure) = (sees == Sees::All).then_some(failure);
    }
}

impl Session for WithFallback<'_> {
    fn scan(&mut self, view: &View) -> Result<Scan, DriverError> {
        let first = self.session.scan(view);
        let Some(failure) = failure_of_scan(view, &first) else {
            return first;
        };
        let Some((sees, mut other)) = self.take_other() else {
            return first;
        };
        let second = other.scan(view);
        if failure_of_scan(view, &second).is_some() {
            return first;
        }
        self.go_on_with(sees, other, failure);
        second
    }

    fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let mut answers = self.session.run(calls);
        let failure_at = |at: usize| Some((at, failure_of_call(&calls[at], &answers[at])?));
        let failed = Vec::from_iter((0..calls.len()).filter_map(failure_at));
        if failed.is_empty() {
            return answers;
        }
        let Some((sees, mut other)) = self.take_other() else {
            return answers;
        };
        let again = Vec::from_iter(failed.iter().map(|(at, _)| calls[*at].clone()));
        let mut overcome = None;
        for ((at, failure), second) in failed.into_iter().zip(other.run(&again)) {
            if second.is_ok() && failure_of_call(&calls[at], &second).is_none() {
                answers[at] = second;
                overcome = Some(failure);
            }
        }
        if let Some(failure) = overcome {
            self.go_on_with(sees, other, failure);
        }
        answers
    }

    fn last_scan(&self) -> Option<&Scan> {
        self.session.last_scan()
    }

    fn has_hidden_gpus(&self) -> bool {
        self.session.has_hidden_gpus()
    }

    fn close(&mut self) {
        self.session.close();
    }
}
