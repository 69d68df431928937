//! The module that `gpu-mode job-submit` prints, in the real slurmctld.

use e2e::{Cluster, Matched, Output, Release, Spec, documented};

scenarios![
    each_release: [
        a_mode_is_refused_at_submission_only_when_that_is_certain,
        the_feature_keeps_modes_on_equipped_nodes,
        a_rest_job_gets_its_mode_or_is_told_how,
    ],
    one_release: [
        the_module_finds_the_directives_that_sbatch_finds,
    ],
];

/// Installs the module as the admin guide says, from n1's configuration.
pub fn with_module(spec: Spec, options: &str) -> Spec {
    spec.set("JobSubmitPlugins", "lua")
        .file(
            "/etc/slurm/job_submit.lua",
            &documented("docs/admin-guide.md", "Checks at submission"),
        )
        .prepare(&format!(
            "on n1 gpu-mode job-submit {options} >/etc/slurm/gpu_mode.lua"
        ))
}

fn a_mode_is_refused_at_submission_only_when_that_is_certain(release: Release) {
    let rules = "[[rule]]\ngroup = 'ops'\npartition = 'staff'\n[[rule]]\npartition = ['gpu', \
                 'staff', 'whole']\nmax_job_gpus = 1\nallow = 'exclusive'\n[[rule]]\nuser = \
                 'bob'\nmax_gpus = 2\nallow = []\n[[rule]]\npartition = 'big'\nmin_gpus = \
                 3\nallow = []";
    let spec = Spec::new(release)
        .two_nodes()
        .line(
            "PartitionName=open Nodes=ALL\nPartitionName=big Nodes=ALL\nPartitionName=staff \
             Nodes=ALL\nPartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE",
        )
        .config(rules);
    let cluster = with_module(spec, "").start();
    let refusal =
        "gpu-mode: the site does not allow p2p for this job (rule 2); allowed here: exclusive";
    for command in [
        "sbatch --wrap true",
        "sbatch --test-only --wrap true",
        "salloc",
        "srun",
        "srun --test-only",
    ] {
        let program = if command.starts_with("sbatch") {
            ""
        } else {
            "true"
        };
        cluster
            .user(&format!(
                "{command} --gres=gpu:1 --gpu-mode=shared {program}"
            ))
            .fails()
            .has(refusal);
    }
    cluster.root("squeue -h -t all").ok().is("");

    for (user, options, is_accepted) in [
        ("alice", "--gpus=1", false),
        ("alice", "-n1 --gpus-per-task=1", false),
        ("alice", "-n2 --gpus-per-task=1", true),
        ("alice", "-N2 --gpus-per-task=1", true),
        ("alice", "-p gpu -N1 --gpus-per-node=1 --array=1-2", false),
        ("alice", "-p gpu,open --gres=gpu:1", true),
        ("alice", "-p staff --gres=gpu:1", true),
        ("alice", "-p whole --gres=gpu:1", true),
        ("alice", "--exclusive --gres=gpu:1", true),
        ("alice", "-N1-2 --gres=gpu:1", true),
        ("alice", "-n20 --gres=gpu:1", true),
        ("alice", "--gres=gpu:2", true),
        ("alice", "", true),
        ("bob", "-p open --gres=gpu:2", false),
        ("bob", "-p open -N2 --gpus=5", true),
        ("alice", "-p big -n1 --gpus=4", false),
        ("alice", "-p big -n2 --gpus-per-task=3", false),
    ] {
        let sbatch = cluster.root(&format!(
            "as-user {user} sbatch --test-only {options} --gpu-mode=p2p --wrap true"
        ));
        if is_accepted {
            sbatch.ok().has(" to start at ");
        } else {
            sbatch.fails().has("does not allow");
        }
    }

    // This is two GPUs, where Slurm takes it at all.
    let twice =
        "sbatch --test-only -p big --gres=gpu:2 --gpus-per-node=2 --gpu-mode=p2p --wrap true";
    match cluster.user(twice).result() {
        Ok(accepted) => accepted.has(" to start at "),
        Err(refused) => refused.has("sbatch: ").lacks("does not allow"),
    };

    let job = cluster.submit("--hold --gres=gpu:2 --gpu-mode=0", "modes");
    cluster
        .user(&format!(
            "scontrol show job {0}; scontrol release {0}",
            job.id
        ))
        .ok()
        .has("AdminComment=gpu-mode=p2p");
    job.completes().is("DDEE");
    assert_eq!(job.field("admin_comment"), "gpu-mode=p2p");
    assert_eq!(
        cluster
            .submit("--gres=gpu:1", "true")
            .field("admin_comment"),
        "(null)"
    );
    cluster
        .root("cat /var/log/slurmctld.out")
        .ok()
        .has("_slurm_rpc_submit_batch_job")
        .lacks("was not checked");
    cluster.assert_clean();
}

fn the_feature_keeps_modes_on_equipped_nodes(release: Release) {
    // n1 is the node image without gpu-mode, where the include matches nothing.
    let cluster = with_module(Spec::new(release).two_nodes(), "--feature gpumode")
        .prepare(
            "sed -i 's/^NodeName=n1/& Features=fast/; s/^NodeName=n2/& \
             Features=fast,big,gpumode/' /etc/slurm/slurm.conf",
        )
        .prepare("on n1 mount -t tmpfs tmpfs /usr/share/gpu-mode")
        .start();
    let show = "echo $SLURMD_NODENAME $(modes)";
    for options in ["", "-C fast", "-C 'fast|big'", "--prefer=fast"] {
        cluster
            .submit(&format!("--gres=gpu:1 --gpu-mode=p2p {options}"), show)
            .completes()
            .is("n2 DEEE");
    }
    cluster
        .submit("--gres=gpu:1 -w n1", show)
        .completes()
        .is("n1 EEEE");
    cluster
        .user("sbatch -w n1 --gres=gpu:1 --gpu-mode=p2p --wrap true")
        .fails()
        .has("Requested node configuration is not available");
    cluster.assert_clean();
}

/// Submits as alice, through a slurmrestd that reads one request and ends.
fn post(cluster: &Cluster, body: &serde_json::Value) -> Output<Matched> {
    let version = match cluster.release {
        "22.05" => "v0.0.38",
        "24.11" => "v0.0.42",
        _ => "v0.0.44",
    };
    let body = body.to_string();
    let head = format!(
        "POST /slurm/{version}/job/submit HTTP/1.1\r\nContent-Type: \
         application/json\r\nConnection: Close\r\nContent-Length: {}",
        body.len()
    );
    cluster.write("/work/request", &format!("{head}\r\n\r\n{body}"));
    let plugin = if cluster.release == "22.05" {
        version
    } else {
        "slurmctld"
    };
    // From 26.05 slurmrestd fails if the request does.
    let security = "SLURMRESTD_SECURITY=disable_unshare_sysv,disable_unshare_files";
    let script =
        format!("cat request | {security} slurmrestd -a rest_auth/local -s {plugin} | cat");
    let (Ok(reply) | Err(reply)) = cluster.user(&script).result();
    reply.has("HTTP/1.1 ")
}

/// The user guide's request.
fn rest_job(release: Release) -> serde_json::Value {
    let mut body: serde_json::Value =
        serde_json::from_str(&documented("docs/user-guide.md", "slurmrestd")).unwrap();
    body["job"]["current_working_directory"] = "/work".into();
    body["job"]["standard_output"] = "/work/%j.out".into();
    body["job"]["script"] = "#!/bin/bash\n#SBATCH --gpu-mode=p2p\n/usr/local/bin/modes".into();
    body["job"]["environment"] = serde_json::json!(["PATH=/usr/local/bin:/usr/bin"]);
    if release == "22.05" {
        body["script"] = body["job"]
            .as_object_mut()
            .unwrap()
            .remove("script")
            .unwrap();
        body["job"]["environment"] = serde_json::json!({"PATH": "/usr/local/bin:/usr/bin"});
        let job = body["job"].as_object_mut().unwrap();
        job.remove("tres_per_node");
        job.insert("gres".into(), "gpu:2".into());
    }
    body
}

fn without_entry(mut body: serde_json::Value) -> serde_json::Value {
    body["job"]
        .as_object_mut()
        .unwrap()
        .remove("spank_environment");
    body
}

fn a_rest_job_gets_its_mode_or_is_told_how(release: Release) {
    let cluster = with_module(Spec::new(release), "").start();
    let mut body = rest_job(release);
    let unread = post(&cluster, &without_entry(body.clone()));
    cluster.root("squeue -h -t all").ok().is("");
    unread.has("spank_environment").has("GPU_MODE=p2p");

    if release == "22.05" {
        post(&cluster, &body).has("Unknown key \\\"spank_environment");
        return;
    }
    post(&cluster, &body).has("job_id");
    cluster.job(1).completes().is("DDEE");
    assert_eq!(cluster.job(1).field("admin_comment"), "gpu-mode=p2p");
    for (entry, refusal) in [
        ("GPU_MODE=%s\"", "is not a GPU mode"),
        ("GPU_MODE=prohibited", "does not allow prohibited"),
    ] {
        body["job"]["spank_environment"] = serde_json::json!([entry]);
        post(&cluster, &body).has(refusal);
    }

    cluster.write(
        "/etc/slurm/plugstack.conf",
        "required gpu_mode.so disabled=yes\n",
    );
    cluster
        .submit("--gres=gpu:1", "#SBATCH --gpu-mode=p2p\nmodes")
        .completes()
        .is("EEEE");
    cluster.assert_clean();
}

fn the_module_finds_the_directives_that_sbatch_finds(release: Release) {
    let cluster = with_module(Spec::new(release).plugin_args("gpu_cmode=yes"), "").start();
    let mut found = 0;
    for lines in [
        "#SBATCH -J x --gpu-mode p2p",
        "\n  # text\n#SBATCH\t--gpu-m='shared' # text",
        "#SBATCH --gpu-mode=exclusive\n#SBATCH \"--gpu-mode\"=p2p",
        "#SBATCH --gpu_cmode=shared",
        "##SBATCH --gpu-mode=p2p",
        " #SBATCH --gpu-mode=p2p",
        "true\n#SBATCH --gpu-mode=p2p",
        "#SBATCH -J x # --gpu-mode=p2p",
        "#SBATCH --comment='see --gpu-mode=p2p' --gpus=1",
        "#SBATCH --comment=see\\ --gpu-mode=p2p",
    ] {
        let sbatch = cluster.user(&format!(
            "sbatch --parsable --hold <<'END'\n#!/bin/sh\n{lines}\ntrue\nEND"
        ));
        let job_id = match sbatch.result() {
            Ok(accepted) => accepted.text.parse().unwrap(),
            Err(refused) => {
                refused.has("sbatch: ").lacks("gpu-mode: ");
                continue;
            }
        };
        let sbatch_finds_it = cluster.job(job_id).field("admin_comment") == "gpu-mode=p2p";
        let mut body = without_entry(rest_job(release));
        body["job"]["script"] = format!("#!/bin/sh\n{lines}\ntrue\n").into();
        let reply = post(&cluster, &body);
        assert_eq!(
            reply.text.contains("GPU_MODE=p2p"),
            sbatch_finds_it,
            "{lines}: {}",
            reply.text
        );
        found += usize::from(sbatch_finds_it);
    }
    assert_eq!(found, 4);
}
