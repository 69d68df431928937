//! A model of the Slurm controller, which answers the commands that the helper runs, in their text.

use std::io;
use std::time::{Duration, Instant};

use gpu_mode_core::util::join;
use gpu_mode_job::child::Finished;
use gpu_mode_job::verdict::Facts;
use gpu_mode_slurm::controller::batch_step::BEFORE_FIRST_LOOK;
use gpu_mode_slurm::controller::commands::Commands;

use crate::job_life;
use crate::world::{Controller, Hold, Hook, Job, JobState, Party, State, World, name_of};

pub struct ModelCommands {
    pub world: World,
    pub node: usize,
    pub deadline: Instant,
    /// The job whose batch step is asking.
    pub script_of: Option<u32>,
}

impl Job {
    pub fn is_in_prolog(&self) -> bool {
        self.state == JobState::Running
            && self.places.iter().any(|place| place.prolog != Hook::Done)
    }

    /// Prologs that have not begun never will.
    pub fn end(&mut self, is_requeued: bool) {
        if self.state == JobState::Running {
            self.state = JobState::Completing { is_requeued };
            self.restarts += u32::from(is_requeued);
        }
    }

    fn state_name(&self) -> &'static str {
        match self.state {
            JobState::Pending => "PENDING",
            JobState::Running => "RUNNING",
            JobState::Completing { .. } => "COMPLETING",
        }
    }

    fn node_list(&self) -> String {
        join(self.places.iter().map(|place| name_of(place.node)), ",")
    }

    /// One of squeue's fields, by its name or its letter.
    fn field(&self, name: &str, clock: Duration) -> String {
        let (reason, eligible) = match self.hold {
            Hold::Never if self.is_in_prolog() => ("Prolog", "2026-12-25T10:00:00"),
            Hold::Never => ("None", "2026-12-25T10:00:00"),
            Hold::Held => ("JobHeldUser", "N/A"),
            Hold::Released => ("None", "N/A"),
        };
        match name {
            "JobID" | "JobArrayID" | "%A" => self.id.to_string(),
            "State" | "%T" => self.state_name().to_owned(),
            "Reason" => reason.to_owned(),
            "EligibleTime" => eligible.to_owned(),
            "BatchFlag" | "Requeue" => u8::from(self.is_batch).to_string(),
            "BatchHost" => join(self.places.first().map(|place| name_of(place.node)), ""),
            "RestartCnt" => self.restarts.to_string(),
            "NumNodes" => self.node_count.to_string(),
            "exit_code" => "0:0".to_owned(),
            "TimeUsed" => format!("0:{}", (clock - self.started_at).as_secs()),
            "admin_comment" => self.comment.clone(),
            "QOS" | "ReqNodes" => String::new(),
            "%N" => self.node_list(),
            "%x" => join(self.excluded.iter().map(|node| name_of(*node)), ","),
            _ => panic!("the model does not know {name}"),
        }
    }

    fn summary(&self, clock: Duration) -> String {
        let keys = [
            ("JobState", "State"),
            ("NodeList", "%N"),
            ("Reason", "Reason"),
            ("ExitCode", "exit_code"),
            ("RunTime", "TimeUsed"),
            ("EligibleTime", "EligibleTime"),
            ("AdminComment", "admin_comment"),
        ];
        let words = keys.map(|(key, name)| format!("{key}={}", self.field(name, clock)));
        words.join(" ").replace("N/A", "Unknown")
    }

    fn details(&self) -> String {
        let mut text = format!(
            "JobId={} \nJobState={} \nNodeList={}\n",
            self.id,
            self.state_name(),
            self.node_list()
        );
        for place in &self.places {
            let whole = format!("gpu:{}(IDX:{})", place.gpus.len(), join(&place.gpus, ","));
            let gres = if place.is_shard {
                "shard:1(1/4)"
            } else {
                &whole
            };
            text += &format!("Nodes={} GRES={gres}\n", name_of(place.node));
        }
        text
    }
}

fn number_in(word: &str) -> u32 {
    word.trim_start_matches(|c: char| !c.is_ascii_digit())
        .parse()
        .unwrap()
}

fn squeue(state: &State, format: &str, job_id: u32) -> Option<String> {
    let job = state.jobs.get(&job_id)?;
    // As for an array's element that was requeued, squeue may not show a job that is completing.
    if format.contains("%T") && job.state != JobState::Running && job.id % 2 == 1 {
        return Some(String::new());
    }
    let end = format!("|{}|", format.split('|').nth(1).unwrap());
    let names = format.split_once('=').unwrap().1.split_terminator(&end);
    let cell = |name: &str| {
        let name = name.trim_start_matches(',').trim_end_matches(":0");
        job.field(name, state.clock) + &end
    };
    Some(names.map(cell).collect::<String>() + "\n")
}

fn list_pids(state: &State, wanted: &str, node: usize) -> String {
    let has_processes = |job: &&Job| job.on(node).is_some_and(|place| place.has_processes);
    let jobs = state.jobs.values().filter(has_processes);
    let jobs = jobs.filter(|job| wanted == "*" || wanted == job.id.to_string());
    join(jobs.map(|job| format!("4711 {} batch 0 0", job.id)), "\n")
}

fn sinfo(state: &State, node: &str) -> &'static str {
    match state.nodes[number_in(node) as usize].drain_reason {
        Some(_) => "state drain\n",
        None => "state mix\n",
    }
}

fn update_job(job: &mut Job, setting: &str) -> Option<()> {
    match setting.split_once('=').unwrap() {
        ("AdminComment", comment) => job.comment = comment.to_owned(),
        ("ExcNodeList", _) if job.state == JobState::Running => return None,
        ("ExcNodeList", nodes) => {
            job.excluded = nodes
                .split(',')
                .map(|node| number_in(node) as usize)
                .collect();
        }
        _ => panic!("the model does not know {setting}"),
    }
    Some(())
}

impl ModelCommands {
    /// `None` if the command fails.
    fn answer(&self, program: &str, words: &[&str]) -> Option<String> {
        let mut state = self.world.state();
        let event = match (program, words) {
            ("squeue", [_, _, _, format, job]) => return squeue(&state, format, number_in(job)),
            ("sinfo", [.., node]) => return Some(sinfo(&state, node).to_owned()),
            ("scontrol", ["--details", "show", "job", id]) => {
                return Some(state.jobs.get(&number_in(id))?.details());
            }
            ("scontrol", ["show", "job", id]) => {
                return Some(state.jobs.get(&number_in(id))?.summary(state.clock));
            }
            ("scontrol", ["listpids", id, _]) => return Some(list_pids(&state, id, self.node)),
            ("scontrol", ["--all", "show", _] | ["notify", _, _]) => return Some(String::new()),
            ("scontrol", ["update", job, setting]) => {
                update_job(state.jobs.get_mut(&number_in(job))?, setting)?;
                "a job was updated"
            }
            ("scontrol", ["update", node, "State=DRAIN", reason]) => {
                let node = &mut state.nodes[number_in(node) as usize];
                assert!(node.has_been_harmed, "a healthy node is drained: {reason}");
                node.drain_reason = Some((*reason).to_owned());
                "a node was drained"
            }
            ("scontrol", ["requeue", "incomplete", id]) => {
                let job = state.jobs.get_mut(&number_in(id))?;
                assert!(
                    job.state != JobState::Running || !job.has_started,
                    "job {id} is requeued after its start"
                );
                job.end(true);
                assert!(job.restarts <= 2, "job {id} is requeued a third time");
                "a job was requeued"
            }
            ("scancel", [id]) => {
                state.jobs.get_mut(&number_in(id))?.end(false);
                "a job was cancelled"
            }
            _ => panic!("the model does not know {program} {words:?}"),
        };
        drop(state);
        self.world.tell(&format!("{program} {}", words.join(" ")));
        self.world.count(event);
        Some(String::new())
    }
}

impl Commands for ModelCommands {
    fn run(&self, program: &str, words: &[&str]) -> io::Result<Finished> {
        self.world.point(Party::Helper, self.node);
        let is_up = self.world.state().controller == Controller::Up || words[0] == "listpids";
        let answer = if is_up {
            self.answer(program, words)
        } else {
            None
        };
        self.world.point(Party::Helper, self.node);
        let failure = if is_up {
            "error: Invalid job id specified"
        } else {
            "Unable to contact slurm controller"
        };
        Ok(Finished {
            code: Some(answer.is_none().into()),
            output: answer.unwrap_or_else(|| failure.to_owned()),
        })
    }

    fn run_as(&self, job: &Facts, program: &str, _: &[&str]) -> io::Result<Finished> {
        assert_eq!(program, "srun");
        self.world.count("a script asked its nodes");
        let is_up = self.world.state().controller == Controller::Up;
        if !is_up || !job_life::finish_prologs(&self.world, job.job_id) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Finished {
            code: Some((!job_life::empty_step(&self.world, job.job_id)).into()),
            output: String::new(),
        })
    }

    fn pause(&self, length: Duration) -> io::Result<()> {
        if self.world.now() + length > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        // The first look must be able to find a prolog that has not ended.
        if length == BEFORE_FIRST_LOOK {
            return Ok(());
        }
        // A prolog that this step has overtaken cannot go on first.
        if self
            .script_of
            .is_some_and(|job_id| !job_life::finish_prologs(&self.world, job_id))
        {
            self.world.state().clock += Duration::from_secs(2000);
        }
        let is_back = self.world.one_in(3);
        let mut state = self.world.state();
        state.clock += length;
        match state.controller {
            Controller::AwayBriefly if is_back => state.controller = Controller::Up,
            Controller::AwayForLong => state.clock += Duration::from_secs(2000),
            Controller::AwayBriefly | Controller::Up => {}
        }
        Ok(())
    }
}
