//! The site's rules, on real jobs.

use e2e::{Release, Spec, documented};

use crate::job_submit::with_module;

scenarios![
    each_release: [
        rules_go_by_facts_that_the_user_cannot_forge,
    ],
    one_release: [
        a_rules_message_is_in_its_refusals,
        the_headline_policy_needs_no_option,
        a_step_can_replace_a_default,
        the_first_recipe_gives_p2p_to_one_account,
        a_reload_keeps_promises_and_a_bad_file_keeps_the_old_one,
    ],
];

const SHOW: &str = "echo ${SLURM_JOB_GPU_MODE-none} $(modes)";

fn the_headline_policy_needs_no_option(release: Release) {
    let cluster = Spec::new(release)
        .config("baseline = 'exclusive'\n[[rule]]\nmin_gpus = 2\ndefault = 'p2p'")
        .start();
    let node = cluster.n1();
    node.root("nvidia-smi -i 0 -c DEFAULT; nvidia-smi -i 3 -c DEFAULT")
        .ok();
    cluster
        .submit("--gres=gpu:1", SHOW)
        .completes()
        .is("exclusive EEED");
    cluster
        .submit("--gres=gpu:2", SHOW)
        .completes()
        .is("p2p DDED");
    cluster
        .submit("--gres=gpu:2 --gpu-mode=exclusive", SHOW)
        .completes()
        .is("exclusive EEED");
    cluster.submit("", SHOW).completes().is("none EEED");
    assert_eq!(
        [1, 2, 3].map(|id| node.records_of(id)[0]["source"].clone()),
        ["baseline", "rule", "option"]
    );
    assert_eq!(node.story(1), ["apply ok 0:D>E", "restore ok 0:E>E"]);
}

fn rules_go_by_facts_that_the_user_cannot_forge(release: Release) {
    let rules = "[[rule]]\ngroup = 'ops'\nallow = 'prohibited'\n[[rule]]\npartition = \
                 'closed'\nallow = 'p2p'\n[[rule]]\npartition = 'gpu'\nuser = 'alice'\nmax_gpus = \
                 1\nallow = 'exclusive'";
    let cluster = Spec::new(release)
        .line("PartitionName=closed Nodes=ALL State=DOWN")
        .config(rules)
        .start();
    cluster
        .submit_as("bob", "--gres=gpu:1 --gpu-mode=prohibited", SHOW)
        .completes()
        .is("prohibited PEEE");
    let forged = "--export=ALL,SLURM_JOB_USER=bob,SLURM_JOB_GID=2000,SLURM_JOB_PARTITION=closed,SLURM_JOB_GPUS=0-1";
    for options in [forged, "-p closed,gpu"] {
        cluster
            .submit(
                &format!("--gres=gpu:1 --gpu-mode=p2p {options}"),
                "echo ran",
            )
            .is_refused("allowed here: exclusive");
    }
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p true; echo ran")
        .completes()
        .has("allowed here: exclusive")
        .has("ran");
    cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", SHOW)
        .completes()
        .is("p2p DDEE");
    cluster.assert_clean();
}

fn a_step_can_replace_a_default(release: Release) {
    let cluster = Spec::new(release).config("baseline = 'exclusive'").start();
    let script = |mode: &str| format!("srun --gpu-mode={mode} true; srun modes");
    cluster
        .submit("--gres=gpu:1", &script("p2p"))
        .completes()
        .is("DEEE");
    let before = cluster.n1().sessions();
    cluster
        .submit("--gres=gpu:1", &script("exclusive"))
        .completes()
        .is("EEEE");
    assert_eq!(cluster.n1().sessions() - before, 2);
    cluster.assert_clean();
}

fn a_reload_keeps_promises_and_a_bad_file_keeps_the_old_one(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let running = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    node.reconfigure("\u{feff}baseline = \"P2P\"\r\n");
    node.root("gpu-mode check-config")
        .ok()
        .is("valid; baseline p2p");
    node.reconfigure("\nbaseline = 'keep'\nbasline = 1\n");
    cluster.wait_for_syslog(
        "keeping the old configuration: /etc/gpu-mode/prologd.toml: line 3: unknown key 'basline'",
    );
    node.root("gpu-mode check-config")
        .fails()
        .has("line 3: unknown key 'basline'");
    node.root("gpu-mode doctor")
        .fails()
        .has("still has its old configuration");
    cluster
        .submit("--gres=gpu:1", SHOW)
        .completes()
        .is("p2p DDEE");
    running.go().completes();
    assert_eq!(node.modes(), "EDEE");
}

fn the_first_recipe_gives_p2p_to_one_account(release: Release) {
    let cluster = Spec::new(release)
        .config(&documented(
            "docs/admin-guide.md",
            "Exclusive everywhere, p2p for one account",
        ))
        .start();
    cluster
        .submit("-A chem --gres=gpu:2 --gpu-mode=p2p", SHOW)
        .completes()
        .is("p2p DDEE");
    cluster
        .submit("-A chem --gres=gpu:2", SHOW)
        .completes()
        .is("exclusive EEEE");
    cluster
        .submit("-A physics --gres=gpu:2 --gpu-mode=p2p", "echo ran")
        .is_refused("allowed here: exclusive");
    cluster.assert_clean();
}

fn a_rules_message_is_in_its_refusals(release: Release) {
    let rule = "[[rule]]\nallow = 'exclusive'\nmessage = 'ask for \"chem\" [run 9] at 100%s'";
    let said = r#"(rule 1): ask for "chem" [run 9] at 100%s; allowed here: exclusive"#;
    let cluster = with_module(Spec::new(release).config(rule), "").start();
    cluster
        .user("sbatch --gres=gpu:1 --gpu-mode=p2p --wrap true")
        .fails()
        .has(said);
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p echo ran")
        .is_refused(said);
    cluster.assert_clean();
}
