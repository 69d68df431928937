//! The plugin's arguments in plugstack.conf.

/// The program that is installed beside the plugin.
pub const HELPER_PROGRAM: &str = "gpu-mode-helper";

/// The site's setting `on_node_fault`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnNodeFault {
    #[default]
    Drain,
    FailJob,
}

impl OnNodeFault {
    pub fn name(self) -> &'static str {
        match self {
            OnNodeFault::Drain => "drain",
            OnNodeFault::FailJob => "fail-job",
        }
    }

    pub fn named(name: &str) -> Option<OnNodeFault> {
        let all = [OnNodeFault::Drain, OnNodeFault::FailJob];
        all.into_iter().find(|setting| setting.name() == name)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Args {
    pub gpu_cmode: bool,
    pub disabled: bool,
    pub on_node_fault: OnNodeFault,
    /// A program to run in the place of [`HELPER_PROGRAM`].
    pub helper: Option<String>,
    /// A mistake here must not stop every `sbatch` of the cluster, so it is logged by slurmd and
    /// skipped.
    pub not_understood: Vec<String>,
}

impl Args {
    pub fn parse(words: impl IntoIterator<Item = String>) -> Args {
        let mut args = Args {
            gpu_cmode: false,
            disabled: false,
            on_node_fault: OnNodeFault::Drain,
            helper: None,
            not_understood: Vec::new(),
        };
        for word in words {
            match word.split_once('=') {
                Some(("gpu_cmode", value @ ("yes" | "no"))) => args.gpu_cmode = value == "yes",
                Some(("disabled", value @ ("yes" | "no"))) => args.disabled = value == "yes",
                Some(("on_node_fault", "drain")) => args.on_node_fault = OnNodeFault::Drain,
                Some(("on_node_fault", "fail-job")) => args.on_node_fault = OnNodeFault::FailJob,
                Some(("helper", path)) if path.starts_with('/') => {
                    args.helper = Some(path.to_owned())
                }
                _ => args.not_understood.push(word),
            }
        }
        args
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_set_aside_and_the_rest_applies() {
        let args = Args::parse(
            [
                "helper=bin/x",
                "gpu_cmode=yes",
                "disabled=1",
                "on_node_fault=fail-job",
            ]
            .map(Into::into),
        );
        assert_eq!(args.not_understood, ["helper=bin/x", "disabled=1"]);
        assert_eq!(
            (args.gpu_cmode, args.disabled, args.on_node_fault),
            (true, false, OnNodeFault::FailJob)
        );
        assert_eq!(args.helper, None);
    }
}
