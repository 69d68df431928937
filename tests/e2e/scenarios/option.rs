//! The option, its variables and its older name, on jobs and on steps.

use e2e::{Release, Spec, host, plugin_dir, root, skip, staged};

scenarios![
    each_release: [
        the_plugin_exports_only_its_hooks,
        every_command_offers_the_option_and_refuses_a_typo,
        spellings_and_variables_give_the_mode,
        a_job_submitted_by_a_job_does_not_inherit,
        junk_on_the_node_changes_and_drains_nothing,
        scrontab_refuses_the_option_and_works_without_it,
        a_mode_without_a_gpu_is_a_notice,
        a_step_may_name_a_mode_which_the_job_then_keeps,
        a_step_that_contradicts_its_job_is_refused,
        gpu_cmode_scripts_run_unchanged,
        disabled_accepts_the_option_and_still_restores,
    ],
];

const SHOW: &str = "printenv SLURM_JOB_GPU_MODE";

fn the_plugin_exports_only_its_hooks(release: Release) {
    let plugin = format!("{}{}/gpu_mode.so", staged(release).display(), plugin_dir());

    host(&format!(
        "nm -D --defined-only -j {plugin} | LC_ALL=C sort | xargs"
    ))
    .ok()
    .is(
        "plugin_name plugin_type plugin_version slurm_spank_exit slurm_spank_init \
         slurm_spank_init_post_opt slurm_spank_job_epilog slurm_spank_job_prolog \
         slurm_spank_task_init slurm_spank_task_init_privileged slurm_spank_task_post_fork",
    );
    host(&format!("readelf -d {plugin}"))
        .ok()
        .has("NODELETE")
        .lacks("libslurm")
        .lacks("nvidia");
    host(
        "cargo tree --quiet --locked -p spank-plugin -e normal --prefix none | cut -d' ' -f1 | \
         sort -u | xargs",
    )
    .ok()
    .is("gpu-mode-job gpu-mode-node libc slurm-sys spank-plugin");
}

fn every_command_offers_the_option_and_refuses_a_typo(release: Release) {
    let cluster = Spec::new(release).start();
    for (command, rest) in [
        ("sbatch", "--wrap true"),
        ("salloc", "true"),
        ("srun", "true"),
    ] {
        cluster
            .user(&format!("{command} --help"))
            .ok()
            .has("--gpu-mode=MODE")
            .lacks("gpu_cmode");
        cluster
            .user(&format!("{command} --gpu-mode=p2pp {rest}"))
            .fails()
            .has("'p2pp' is not a GPU mode; use p2p")
            .has("exclusive");
        let variable = format!("{}_GPU_MODE", command.to_uppercase());
        cluster
            .user(&format!("{variable}=1 {command} {rest}"))
            .fails()
            .has(&variable)
            .has("exclusive-thread");
    }
    cluster
        .user("printf '#!/bin/sh\\n#SBATCH --gpu-mode=mig\\n' | sbatch")
        .fails()
        .has("is not a GPU mode");
    cluster.user("squeue -h -t all").ok().is("");
}

fn spellings_and_variables_give_the_mode(release: Release) {
    let cluster = Spec::new(release).start();
    let batch = |before: &str, options: &str, line: &str| {
        let script = format!(
            "printf '#!/bin/sh\\n#SBATCH --gres=gpu:1 -o /work/%%j.out {line}\\n{SHOW} || echo \
             none'"
        );
        cluster.job(
            cluster
                .user(&format!("{script} | {before} sbatch --parsable {options}"))
                .ok()
                .text
                .parse()
                .unwrap(),
        )
    };
    for (job, mode) in [
        (batch("", "--gpu-mode Shared", ""), "p2p"),
        (batch("", "", "--gpu-mode=EXCLUSIVE-PROCESS"), "exclusive"),
        (batch("", "--gpu-mode=0", "--gpu-mode=3"), "p2p"),
        (batch("SBATCH_GPU_MODE=default", "", ""), "p2p"),
        (
            batch("SBATCH_GPU_MODE=p2p", "", "--gpu-mode=exclusive"),
            "exclusive",
        ),
        (
            batch(
                "SALLOC_GPU_MODE=p2p SRUN_GPU_MODE=p2p SLURM_JOB_GPU_MODE=p2p",
                "",
                "",
            ),
            "none",
        ),
    ] {
        job.completes().is(mode);
    }
    cluster
        .user("SALLOC_GPU_MODE=p2p SBATCH_GPU_MODE=exclusive salloc --gres=gpu:4 ssh n1 modes")
        .ok()
        .is("DDDD");
    cluster
        .user(&format!("SRUN_GPU_MODE=p2p srun --gres=gpu:1 {SHOW}"))
        .ok()
        .is("p2p");
    cluster.assert_clean();
}

fn a_job_submitted_by_a_job_does_not_inherit(release: Release) {
    let cluster = Spec::new(release).start();
    let child = |line: &str| {
        format!(
            "#!/bin/sh\n#SBATCH --gres=gpu:1 -o /work/%j.out {line}\nsrun {SHOW} 2>/dev/null || \
             echo none\n"
        )
    };
    cluster.write("/work/plain.sh", &child(""));
    cluster.write("/work/own.sh", &child("--gpu-mode=exclusive"));
    let children =
        "sbatch --parsable plain.sh; srun sbatch --parsable plain.sh; sbatch --parsable own.sh";
    for parent in ["sbatch --gpu-mode=p2p", "SBATCH_GPU_MODE=p2p sbatch"] {
        let parent = cluster
            .user(&format!(
                "{parent} --parsable --gres=gpu:1 -o %j.out --wrap '{children}'"
            ))
            .ok();
        let ids = cluster.job(parent.text.parse().unwrap()).completes().text;
        let modes: Vec<String> = ids
            .lines()
            .map(|id| cluster.job(id.parse().unwrap()).completes().text)
            .collect();
        assert_eq!(modes, ["none", "none", "exclusive"]);
    }
    cluster.assert_clean();
}

fn junk_on_the_node_changes_and_drains_nothing(release: Release) {
    // Without Alloc it is the step that brings the variables to the prolog, so a user can put in
    // what they like.
    let cluster = Spec::new(release).set("PrologFlags", "").start();
    for junk in [r"$'\xff\n%s%n $(reboot)'", "$(printf %9000s | tr ' ' x)"] {
        let step = format!("env SLURM_SPANK_GPU_MODE={junk} srun echo ran");
        cluster
            .user(&format!("salloc --gres=gpu:1 {step}"))
            .fails()
            .has("gpu-mode: n1: '")
            .has("is not a GPU mode");
    }
    cluster
        .user("SLURM_SPANK__SLURM_SPANK_OPTION_gpu_mode_gpu_mode=junk srun true")
        .fails()
        .has("not a GPU mode");
    cluster
        .user(
            "SLURM_SPANK_GPU_MODE=junk _SLURM_SPANK_OPTION_gpu_mode_gpu_mode=junk srun \
             --gres=gpu:1 echo ran",
        )
        .ok()
        .is("ran");
    assert_eq!(cluster.n1().sets(), [""; 0]);
    assert_eq!(cluster.n1().story(1), ["refuse refused"]);
    cluster
        .submit(
            r"--gres=gpu:4 --gpu-mode=p2p --comment=$'caf\xe9\xff' -J $'\xfe'",
            "modes",
        )
        .completes()
        .is("DDDD");
    cluster.assert_clean();
}

fn scrontab_refuses_the_option_and_works_without_it(release: Release) {
    if !root(release).join("usr/bin/scrontab").exists() {
        skip("Debian has no scrontab for this release");
    }
    let cluster = Spec::new(release).set("ScronParameters", "enable").start();
    let install = |option| {
        cluster.user(&format!(
            "printf '#SCRON --gres=gpu:1 {option}\\n0 0 1 1 * true\\n' | scrontab -"
        ))
    };
    install("--gpu-mode=p2p").fails().has("gpu-mode");
    cluster.user("squeue -h").ok().is("");
    install("").ok().is("");
    cluster.user("squeue -h -o %T").ok().is("PENDING");
}

fn a_mode_without_a_gpu_is_a_notice(release: Release) {
    let cluster = Spec::new(release).without_daemon().start();
    for (job, step) in [("--gpu-mode=p2p", ""), ("", "--gpu-mode=p2p")] {
        let output = cluster.submit(
            &format!("-n2 {job}"),
            &format!("srun {step} true && srun {step} true && echo ran"),
        );
        output
            .completes()
            .has_once("gpu-mode: n1: ")
            .has("--gpus-per-node=N")
            .has("ran");
    }
    cluster.wait_until_idle();
}

fn a_step_may_name_a_mode_which_the_job_then_keeps(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let neighbour = cluster.submit("--gres=gpu:1", "hold").held();
    let steps = format!(
        "srun -n1 modes; srun -n8 --gpu-mode=p2p modes | uniq; ssh n1 modes; srun -n1 {SHOW}"
    );
    cluster
        .user(&format!("salloc -n8 --gres=gpu:2 bash -c '{steps}'"))
        .ok()
        .is("EE\nDD\nEDDE\np2p");
    neighbour.go().completes();
    cluster.assert_clean();
    assert_eq!(
        cluster.n1().story(2),
        ["apply ok 1:E>D 2:E>D", "restore ok 1:D>E 2:D>E"]
    );
    assert_eq!(
        (
            &cluster.n1().records_of(2)[0]["source"],
            cluster.n1().sessions()
        ),
        (&"step".into(), 2)
    );
}

fn a_step_that_contradicts_its_job_is_refused(release: Release) {
    let cluster = Spec::new(release).start();
    let script = "srun --gpu-mode=exclusive echo ran || echo failed; srun -n1 modes";
    let job = cluster.submit("-n4 --gres=gpu:1 --gpu-mode=p2p", script);
    job.completes()
        .has_once("n1: this job's GPUs are in p2p mode")
        .has("failed\nDEEE")
        .lacks_line("ran");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D", "refuse refused", "restore ok 0:D>E"]
    );
    cluster
        .user("salloc -n2 srun -n1 --gpu-mode=p2p true : -n1 true")
        .fails()
        .has("cannot differ in --gpu-mode");
    cluster.assert_clean();
}

fn gpu_cmode_scripts_run_unchanged(release: Release) {
    let rule = "[[rule]]\nuser = 'bob'\nallow = 'prohibited'";
    let cluster = Spec::new(release)
        .plugin_args("gpu_cmode=yes")
        .config(rule)
        .start();
    cluster
        .submit(
            "",
            "#SBATCH --gres=gpu:4\n#SBATCH --gpu_cmode=shared\nsrun modes",
        )
        .completes()
        .is("DDDD");
    cluster
        .submit("--gres=gpu:4", "srun --gpu_cmode=shared modes")
        .completes()
        .is("DDDD");
    cluster
        .submit(
            "--gres=gpu:4 --gpu_cmode=exclusive",
            &format!("srun --gpu_cmode=1 {SHOW}"),
        )
        .completes()
        .is("exclusive");
    cluster
        .submit_as("bob", "--gres=gpu:4 --gpu_cmode=prohibited", "modes")
        .completes()
        .is("PPPP");
    cluster
        .submit("--gres=gpu:4 --gpu_cmode=prohibited", "echo ran")
        .is_refused("allowed here: p2p, exclusive");
    cluster.assert_clean();
}

fn disabled_accepts_the_option_and_still_restores(release: Release) {
    let cluster = Spec::new(release).start();
    let running = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    let queued = cluster.submit("--gres=gpu:4 --gpu-mode=p2p", "modes");
    cluster.write(
        "/etc/slurm/plugstack.conf",
        "required gpu_mode.so disabled=yes\n",
    );
    cluster.n1().restart_slurmd();
    running.go().completes();
    queued
        .completes()
        .is("gpu-mode: n1: switched off on this node; no GPU is changed\nEEEE");
    cluster
        .user("srun --gres=gpu:4 --gpu-mode=p2p modes")
        .ok()
        .has("switched off at this site")
        .has("EEEE");
    assert_eq!(cluster.n1().sets(), ["set 0 0", "set 0 3"]);
    cluster.assert_clean();
}
