//! The plugin's arguments in plugstack.conf.

use crate::consequence::OnNodeFault;

const DEFAULT_HELPER: &str = "/usr/bin/gpu-mode";

#[derive(Debug, PartialEq, Eq)]
pub struct Args {
    pub gpu_cmode: bool,
    pub disabled: bool,
    pub on_node_fault: OnNodeFault,
    pub helper: String,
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
            helper: DEFAULT_HELPER.to_owned(),
            not_understood: Vec::new(),
        };
        for word in words {
            match word.split_once('=') {
                Some(("gpu_cmode", value @ ("yes" | "no"))) => args.gpu_cmode = value == "yes",
                Some(("disabled", value @ ("yes" | "no"))) => args.disabled = value == "yes",
                Some(("on_node_fault", "drain")) => args.on_node_fault = OnNodeFault::Drain,
                Some(("on_node_fault", "fail-job")) => args.on_node_fault = OnNodeFault::FailJob,
                Some(("helper", path)) if path.starts_with('/') => args.helper = path.to_owned(),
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
        assert_eq!(args.helper, DEFAULT_HELPER);
    }
}
