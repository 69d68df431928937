//! The job-submit module against the daemon's policy, on seeded rules and jobs, in each Lua that
//! Slurm is built with.

use e2e::{Release, Spec};
use fastrand::Rng;
use gpu_mode_core::config::Config;
use gpu_mode_core::policy::{Count, Decision, Fact, Grant, Policy, RuleFacts, Source};
use gpu_mode_job::mode::JobMode;

scenarios![
    one_release: [
        the_module_refuses_what_the_daemon_would_and_no_more,
    ],
];

const CONFIGURATIONS: u64 = 60;
const JOBS: usize = 60;

/// The last of each tries to get out of a Lua string.
const PARTITIONS: [&str; 3] = ["gpu", "lab", "a\"]]\\é %s"];
const ACCOUNTS: [&str; 3] = ["chem", "chem-smith", "x\" os.exit(3) --"];
const QOS: [&str; 2] = ["normal", "long"];

fn some_of(rng: &mut Rng, names: &[&str]) -> String {
    serde_json::json!([rng.choice(names), rng.choice(names)]).to_string()
}

fn random_rule(rng: &mut Rng) -> String {
    let conditions = [
        format!("partition = {}", some_of(rng, &PARTITIONS)),
        format!("account = {}", some_of(rng, &ACCOUNTS)),
        format!("account_tree = {}", some_of(rng, &ACCOUNTS)),
        format!("qos = {}", some_of(rng, &QOS)),
        format!("user = {}", some_of(rng, &["u1", "u2", "3"])),
        format!("group = {}", some_of(rng, &["1", "ops"])),
        format!("min_gpus = {}", rng.u32(1..4)),
        format!("max_gpus = {}", rng.u32(1..4)),
        format!("min_job_gpus = {}", rng.u32(1..6)),
        format!("max_job_gpus = {}", rng.u32(1..6)),
    ];
    let chosen: String = conditions
        .iter()
        .filter(|_| rng.u8(..5) == 0)
        .map(|line| format!("{line}\n"))
        .collect();
    let allow: Vec<&str> = JobMode::ALL
        .map(JobMode::name)
        .into_iter()
        .filter(|_| rng.bool())
        .collect();
    let message = rng.choice(["", "message = 'see \"]]\\é %s'"]).unwrap();
    format!("[[rule]]\n{chosen}allow = {allow:?}\n{message}\n")
}

fn random_configuration(rng: &mut Rng) -> (String, Policy) {
    loop {
        let text: String = (0..rng.u8(1..5)).map(|_| random_rule(rng)).collect();
        if let Ok(config) = Config::parse(text.as_bytes()) {
            return (text, config.policy);
        }
    }
}

struct Case {
    /// What slurmctld would give the module.
    lua: String,
    /// What the job's first node would learn.
    facts: RuleFacts,
    mode: JobMode,
    /// The submission tells every fact but the groups and the accounts above.
    is_plain: bool,
}

fn lua_text(text: &str) -> String {
    format!("[===[{text}]===]")
}

fn random_case(rng: &mut Rng) -> Case {
    let (partition, account, qos) = (
        rng.choice(PARTITIONS).unwrap(),
        rng.choice(ACCOUNTS).unwrap(),
        rng.choice(QOS).unwrap(),
    );
    let (uid, nodes, each) = (rng.u32(1..4), rng.u32(1..3), rng.u32(1..4));
    let mut facts = RuleFacts::default();
    facts.add_all(Fact::Partition, &[partition]);
    facts.add_account(account);
    facts.add_all(
        Fact::AccountTree,
        &[if account == "chem-smith" {
            "chem"
        } else {
            "root"
        }],
    );
    facts.add_all(Fact::Qos, &[qos]);
    facts.add_all(Fact::User, &[format!("u{uid}"), uid.to_string()]);
    facts.add_all(
        Fact::Group,
        &[
            uid.to_string().as_str(),
            rng.choice(["ops", "others"]).unwrap(),
        ],
    );
    (facts.gpus, facts.job_gpus) = (Count::exactly(each), Count::exactly(each * nodes));

    // For each fact, the first way of submitting tells it, and the others leave it open.
    let all = each * nodes;
    let ways = [
        vec![
            format!("partition = {}", lua_text(partition)),
            format!("partition = {}", lua_text(&format!("lab,{partition}"))),
            "reservation = 'r'".into(),
        ],
        vec![
            format!("qos = '{}'", qos.to_uppercase()),
            format!("qos = 'normal,{qos}'"),
            "qos = nil".into(),
        ],
        vec![
            format!(
                "tres_per_node = 'gres/gpu:a100:{each}', min_nodes = {nodes}, max_nodes = {nodes}"
            ),
            format!("tres_per_node = 'gres:nic,gres:gpu:{each}', num_tasks = {nodes}"),
            format!("tres_per_job = 'gres/gpu={all}'"),
            format!("tres_per_node = 'gres/gpu:{each},gres/gpu:{each}', min_nodes = {nodes}"),
            format!("tres_per_task = 'cpu=2,gres/gpu=1', num_tasks = {all}, bitflags = 16384"),
            "tres_per_node = 'gres/gpu', shared = 0".into(),
        ],
    ];
    let is_plain = rng.bool();
    let fields: Vec<String> = ways
        .into_iter()
        .map(|ways| ways[if is_plain { 0 } else { rng.usize(..ways.len()) }].clone())
        .collect();
    let mode = rng.choice(JobMode::ALL).unwrap();
    let lua = format!(
        "{{ {}, {} = {}, user_id = {uid}.0, user_name = 'u{uid}', group_id = {uid}.0, \
         spank_job_env = {{ [0] = 'GPU_MODE={}' }} }}",
        fields.join(", "),
        rng.choice(["account", "default_account"]).unwrap(),
        lua_text(account),
        rng.choice(mode.spellings()).unwrap(),
    );
    Case {
        lua,
        facts,
        mode,
        is_plain,
    }
}

/// Stands in for slurmctld, and prints one line for each job.
fn harness() -> String {
    let partitions = PARTITIONS.map(|name| format!("[ {} ] = {{ max_share = 1 }}", lua_text(name)));
    format!(
        "slurm = {{ SUCCESS = 0, ERROR = -1, log_user = function(_, text) print(text) end, log_info = error }}
        function try(job) if module.submit(job, {{ {} }}, 0) == 0 then print('accepted') end end\n",
        partitions.join(", ")
    )
}

fn check(policy: &Policy, case: &Case, answer: &str) {
    let asked = Grant {
        mode: case.mode,
        source: Source::Option,
    };
    let is_decidable = case.is_plain
        && !policy.has_condition(Fact::Group)
        && !policy.has_condition(Fact::AccountTree);
    let expected = match policy.decide(&case.facts, Some(asked)) {
        Decision::Give(_) => "accepted".to_owned(),
        Decision::Refuse(problem) if is_decidable => format!("gpu-mode: {problem}"),
        Decision::Refuse(_) => return,
        Decision::DependsOn(facts) => panic!("the test has left out {facts:?}"),
    };
    assert_eq!(answer, expected, "{}\n{policy:#?}", case.lua);
}

fn the_module_refuses_what_the_daemon_would_and_no_more(release: Release) {
    let cluster = Spec::new(release).boot();
    let (mut script, mut cases) = (harness(), Vec::new());
    for seed in 0..CONFIGURATIONS {
        let rng = &mut Rng::with_seed(seed);
        let (text, policy) = random_configuration(rng);
        cluster.write(&format!("/work/{seed}.toml"), &text);
        script += &format!("module = dofile('{seed}.toml.lua')\n");
        for _ in 0..JOBS {
            let case = random_case(rng);
            script += &format!("try({})\n", case.lua);
            cases.push((policy.clone(), case));
        }
    }
    cluster.write("/work/test.lua", &script);
    cluster
        .user("for file in *.toml; do gpu-mode job-submit $file >$file.lua; done")
        .ok();
    for lua in ["lua5.1", "lua5.3", "lua5.4"] {
        let output = cluster.user(&format!("{lua} test.lua")).ok().text;
        assert_eq!(output.lines().count(), cases.len());
        for ((policy, case), answer) in cases.iter().zip(output.lines()) {
            check(policy, case, answer);
        }
        let refusals = |is_plain| {
            cases
                .iter()
                .zip(output.lines())
                .filter(|((_, case), answer)| case.is_plain == is_plain && *answer != "accepted")
                .count()
        };
        assert!(refusals(true) > 300 && refusals(false) > 300);
    }
}
