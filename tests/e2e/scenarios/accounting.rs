//! Rules that need the controller, and what slurmdbd keeps of a job's mode.

use e2e::{Cluster, Release, Spec, documented, wait_until};

use crate::doctor::finds;
use crate::job_submit::with_module;

scenarios![
    each_release: [
        rules_go_by_qos_and_by_the_tree_of_accounts,
        a_job_has_one_default_on_all_its_nodes,
    ],
    one_release: [
        the_controller_is_asked_only_where_a_rule_needs_it,
        a_restriction_that_cannot_be_evaluated_refuses,
    ],
];

const SHOW: &str = "echo ${SLURM_JOB_GPU_MODE-none} $(modes)";
const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";

const RULES: &str =
    "[[rule]]\nqos = 'Long'\nallow = 'exclusive'\n[[rule]]\naccount_tree = 'science'\nallow = []";

fn rules_go_by_qos_and_by_the_tree_of_accounts(release: Release) {
    let cluster = with_module(Spec::new(release).accounting().config(RULES), "").start();
    let node = cluster.n1();
    // The module cannot know that chem-smith, alice's default, is below science.
    let below = cluster.submit(P2P, "echo ran");
    below.is_refused("(rule 2); allowed here: none");
    assert_eq!(node.records_of(below.id)[0]["rule"], 2);
    let granted = cluster.submit(&format!("{P2P} -A physics"), SHOW);
    granted.completes().is("p2p DEEE");
    cluster
        .user(&format!("sbatch {P2P} -A physics --qos=long --wrap true"))
        .fails()
        .has("(rule 1); allowed here: exclusive");
    cluster
        .submit(
            "--gres=gpu:1 -A physics --qos=long",
            "srun --gpu-mode=p2p true; true",
        )
        .completes()
        .has("(rule 1); allowed here: exclusive");
    let changed = cluster.submit(&format!("{P2P} -A physics --hold"), "echo ran");
    assert_eq!(changed.field("admin_comment"), "gpu-mode=p2p");
    cluster
        .user(&format!(
            "scontrol update JobId={0} QOS=long; scontrol release {0}",
            changed.id
        ))
        .ok();
    changed.is_refused("(rule 1)");

    let kept = |id: u32| {
        cluster
            .user(&format!("sacct -nXP -j {id} -o AdminComment"))
            .ok()
            .text
    };
    wait_until("sacct", || {
        kept(granted.id) == "gpu-mode=p2p"
            && kept(below.id).starts_with("gpu-mode=p2p gpu-mode: n1: the site")
    });

    node.root("gpu-mode explain -A chem-smith --qos normal")
        .ok()
        .has("rule 2 (account_tree science) applies");
    node.root("gpu-mode explain -A physics --qos normal")
        .ok()
        .has("no rule applies");
    doctor_knows_the_names(&cluster);
    cluster.assert_clean();
}

fn doctor_knows_the_names(cluster: &Cluster) {
    cluster
        .n1()
        .root("gpu-mode doctor --strict")
        .ok()
        .has("every name in them exists");
    let rule = "[[rule]]\npartition = ['gpu', 'gpus']\ngroup = ['ops', 'opps']\nqos = ['long', \
                'lung']\naccount = ['chem', 'physics', 'chme']";
    cluster.n1().reconfigure(rule);
    finds(
        cluster,
        "",
        "warning",
        "rule 1 names the account 'chem', and does not apply to those below it, such as chem-smith",
        "account_tree",
    );
    let report = cluster.n1().root("gpu-mode doctor --quiet").ok().text;
    let wrong: Vec<&str> = report
        .lines()
        .filter(|line| line.ends_with("does not exist"))
        .filter_map(|line| line.split('\'').nth(1))
        .collect();
    assert_eq!(wrong, ["opps", "gpus", "lung", "chme"], "{report}");
}

fn a_job_has_one_default_on_all_its_nodes(release: Release) {
    let recipe = documented(
        "docs/admin-guide.md",
        "p2p for multi-GPU jobs, with no option",
    );
    let cluster = Spec::new(release).two_nodes().config(&recipe).start();
    let each_node = "srun --ntasks-per-node=1 sh -c 'echo $SLURM_JOB_GPU_MODE'";
    for options in ["-N2 --gpus=5", "-N2 --gres=gpu:1"] {
        cluster
            .submit(options, each_node)
            .completes()
            .is("p2p\np2p");
    }
    cluster
        .submit("--gres=gpu:1", each_node)
        .completes()
        .is("exclusive");
    cluster
        .user(
            "srun -w n1 --gres=gpu:1 printenv SLURM_JOB_GPU_MODE : -w n2 --gres=gpu:1 printenv \
             SLURM_JOB_GPU_MODE",
        )
        .ok()
        .is("p2p\np2p");
    cluster.assert_clean();
}

/// Makes each of Slurm's commands that the helper runs leave a line in /work/calls.
fn counting_calls(spec: Spec, rules: &str) -> Spec {
    let wrapper =
        |name| format!("#!/bin/sh\necho {name} >>/work/calls\nexec /usr/bin/{name} \"$@\"\n");
    spec.config(&format!("slurm_prefix = '/usr/local/counted'\n{rules}"))
        .file("/usr/local/counted/bin/scontrol", &wrapper("scontrol"))
        .file("/usr/local/counted/bin/squeue", &wrapper("squeue"))
        .prepare("chmod +x /usr/local/counted/bin/*")
}

fn the_controller_is_asked_only_where_a_rule_needs_it(release: Release) {
    let rules = "[[rule]]\nuser = 'bob'\nqos = 'long'\nallow = \
                 'exclusive'\n[[rule]]\nmin_job_gpus = 2\ndefault = 'p2p'";
    let cluster = counting_calls(Spec::new(release).two_nodes(), rules).start();
    for (user, options, calls) in [
        ("alice", "--gres=gpu:1", ""),
        ("alice", "--gres=gpu:2", ""),
        ("bob", "--gres=gpu:1 --gpu-mode=exclusive", ""),
        ("bob", P2P, "squeue\n"),
    ] {
        cluster.write("/work/calls", "");
        cluster.submit_as(user, options, "true").completes();
        assert_eq!(cluster.read("/work/calls"), calls, "{user} {options}");
    }
    // A script on several nodes has a question of its own, so these jobs have none.
    for (gpus, calls) in [(2, ""), (1, "scontrol\nscontrol\n")] {
        cluster.write("/work/calls", "");
        cluster
            .user(&format!("srun -N2 --gres=gpu:{gpus} true"))
            .ok();
        assert_eq!(cluster.read("/work/calls"), calls, "{gpus}");
    }
    cluster.assert_clean();
}

fn a_restriction_that_cannot_be_evaluated_refuses(release: Release) {
    // This cluster has no accounts.
    let rules = "[[rule]]\naccount_tree = 'chem'\ndefault = 'exclusive'\nallow = 'exclusive'";
    let cluster = Spec::new(release).config(rules).start();
    let refused = cluster.submit(&format!("{P2P} -A chem-smith"), "echo ran");
    refused.is_sent_away(
        "depend on this job's parent accounts, which could not be learned (the controller has no \
         accounts)",
    );
    assert_eq!(
        cluster.n1().records_of(refused.id)[0]["cause"],
        "rule_unknown"
    );
    cluster
        .submit("--gres=gpu:1 -A chem-smith", "echo ran")
        .is_sent_away("could not be learned");
    cluster
        .submit("--gres=gpu:1 -A chem-smith --gpu-mode=exclusive", SHOW)
        .completes()
        .is("exclusive EEEE");
    cluster.submit(P2P, SHOW).completes().is("p2p DEEE");
    finds(
        &cluster,
        "",
        "error",
        "the controller has no accounts",
        "slurmdbd",
    );

    // The node's name service forgets bob, and so that he is in ops.
    cluster
        .n1()
        .reconfigure("[[rule]]\ngroup = 'ops'\nallow = 'exclusive'");
    cluster
        .n1()
        .root(
            "grep -v ^bob: /etc/passwd >/run/passwd; sed 's/:bob$/:/' /etc/group >/run/group; \
             mount --bind /run/passwd /etc/passwd; mount --bind /run/group /etc/group",
        )
        .ok();
    let unknown = cluster.submit_as("bob", P2P, "echo ran");
    unknown.is_sent_away("could not be learned");
    assert_eq!(
        cluster.n1().records_of(unknown.id)[0]["cause"],
        "rule_unknown"
    );
}
