//! One line of a selftest's report, and the checks that both selftests make.

use gpu_mode_core::client::{self, Control};
use gpu_mode_core::gpu::Gpu;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::mode::{ComputeMode, JobMode};
use serde::Serialize;

use crate::cuda::{Admission, Probe};
use crate::table::or_dash;

#[derive(Serialize)]
pub struct Check {
    pub check: String,
    /// Null if the check was skipped.
    pub passed: Option<bool>,
    pub seen: String,
}

/// All steps share one connection, since the daemon puts the GPU back when that ends.
pub fn have_done(daemon: &mut Control, request: &Request) -> Result<(), Problem> {
    client::report_in(daemon.ask(request))
        .problem
        .map_or(Ok(()), Err)
}

/// Reads the mode in an NVML session of its own.
pub fn read_back(check: String, gpu: &Gpu, expected: Option<ComputeMode>) -> Check {
    let row = client::status().ok().and_then(|status| {
        status
            .gpus
            .into_iter()
            .find(|row| row.gpu().as_ref() == Some(gpu))
    });
    let seen = row.and_then(|row| row.mode);
    Check {
        check,
        passed: Some(seen.is_some() && seen == expected),
        seen: format!("reads back as {}", or_dash(seen)),
    }
}

impl Check {
    pub fn of_admissions(check: String, both: [Admission; 2], expected: [bool; 2]) -> Check {
        let (passed, seen) = match both {
            [Admission::NoCuda, _] | [_, Admission::NoCuda] => {
                (None, Admission::NoCuda.to_string())
            }
            [broken @ Admission::Broken(_), _] | [_, broken @ Admission::Broken(_)] => {
                (Some(false), broken.to_string())
            }
            [first, second] => (
                Some(both.map(|it| it == Admission::Admitted) == expected),
                format!("first {first}, second {second}"),
            ),
        };
        Check {
            check,
            passed,
            seen,
        }
    }

    /// Has two processes open a GPU that is in this mode, with no MPS daemon.
    pub fn of_mode(gpu: &Gpu, mode: JobMode) -> Check {
        let (expected, claim) = match mode.compute_mode() {
            ComputeMode::Default => ([true, true], "admits two processes"),
            ComputeMode::ExclusiveProcess => ([true, false], "refuses a second process"),
            ComputeMode::Prohibited => ([false, false], "refuses every process"),
        };
        let check = format!("{mode} {claim}");
        let start = || Probe::start(&gpu.id.uuid, &[]);
        match start().and_then(|first| Ok([first.admission, start()?.admission])) {
            Ok(both) => Check::of_admissions(check, both, expected),
            Err(error) => Check {
                check,
                passed: Some(false),
                seen: format!("the probe failed: {error}"),
            },
        }
    }
}
