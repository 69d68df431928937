//! The arguments with which the plugin has a refused job stopped.

/// `SLURM_BATCH_SCRIPT` in slurm.h.
pub const BATCH_STEP_ID: u32 = 0xffff_fffb;

/// `SLURM_EXTERN_CONT` in slurm.h.
pub const EXTERN_STEP_ID: u32 = 0xffff_fffc;

/// Who wants Slurm told what a verdict owes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Prolog,
    /// The task hook of the batch step, which is about to fail.
    BatchStep,
    /// The task hook of any other step, which is about to fail.
    Step,
    /// The epilog or `reconcile`.
    Other,
}

impl Caller {
    pub fn name(self) -> &'static str {
        match self {
            Caller::Prolog => "prolog",
            Caller::BatchStep => "batch-step",
            Caller::Step => "step",
            Caller::Other => "other",
        }
    }

    pub fn named(name: &str) -> Result<Caller, &'static str> {
        let all = [
            Caller::Prolog,
            Caller::BatchStep,
            Caller::Step,
            Caller::Other,
        ];
        all.into_iter()
            .find(|caller| caller.name() == name)
            .ok_or("not a caller")
    }
}

/// What a batch step asks the controller before its script starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// An earlier run may have left its reason in the job's `AdminComment`.
    EarlierRefusal,
    /// The job has no mode here, but may have one on another node: by a default, or because another
    /// component of a heterogeneous job has named one.
    ModeElsewhere,
    /// The script may start only if no other node has refused the job.
    OtherNodes,
}

impl Question {
    pub fn name(self) -> &'static str {
        match self {
            Question::EarlierRefusal => "earlier-refusal",
            Question::ModeElsewhere => "mode-elsewhere",
            Question::OtherNodes => "other-nodes",
        }
    }

    pub fn named(name: &str) -> Result<Question, &'static str> {
        let all = [
            Question::EarlierRefusal,
            Question::ModeElsewhere,
            Question::OtherNodes,
        ];
        all.into_iter()
            .find(|question| question.name() == name)
            .ok_or("not a question")
    }
}

/// How long the helper waits for a batch job's prologs. The plugin tries a brief wait first, so that
/// it can tell the user of a long one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Brief,
    Long,
}

/// The helper's answer starts with this if a brief wait was not enough.
pub const STILL_WAITING: &str = "the script waits for ";

impl Wait {
    pub fn name(self) -> &'static str {
        match self {
            Wait::Brief => "brief",
            Wait::Long => "long",
        }
    }

    pub fn named(name: &str) -> Result<Wait, &'static str> {
        [Wait::Brief, Wait::Long]
            .into_iter()
            .find(|wait| wait.name() == name)
            .ok_or("not a wait")
    }
}
