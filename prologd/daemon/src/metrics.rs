//! Prometheus metrics, as a file for node_exporter's textfile collector. No label holds text from a
//! user.

use std::collections::BTreeMap;
use std::fmt::Write;

use gpu_mode_common::cause::Cause;
use gpu_mode_common::mode::ComputeMode;
use gpu_mode_shared::audit::{Event, Outcome, Record};
use gpu_mode_shared::gpu::{GpuId, Minor, Uuid};
use gpu_mode_shared::util::name_of;

const BUCKETS_MS: [u64; 9] = [5, 10, 25, 100, 250, 1000, 2500, 10_000, 60_000];

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS_MS.len()],
    count: u64,
    sum_ms: u64,
}

/// Counts since the daemon started, and each GPU's mode when it was last read.
#[derive(Default)]
pub struct Metrics {
    modes: BTreeMap<Uuid, (Minor, ComputeMode)>,
    successes: BTreeMap<Event, u64>,
    refusals: BTreeMap<Cause, u64>,
    faults: BTreeMap<Cause, u64>,
    latency: BTreeMap<Event, Histogram>,
}

impl Metrics {
    pub fn saw(&mut self, gpu: &GpuId, mode: ComputeMode) {
        self.modes.insert(gpu.uuid.clone(), (gpu.minor, mode));
    }

    /// Forgets the GPUs that are no longer there.
    pub fn keep_only(&mut self, present: impl Fn(&Uuid) -> bool) {
        self.modes.retain(|uuid, _| present(uuid));
    }

    pub fn count(&mut self, record: &Record) {
        let cause = record.cause.unwrap_or(Cause::Internal);
        *match record.result {
            Outcome::Ok => self.successes.entry(record.event).or_default(),
            Outcome::Refused => self.refusals.entry(cause).or_default(),
            Outcome::Failed => self.faults.entry(cause).or_default(),
        } += 1;
        if matches!(record.event, Event::Apply | Event::Restore) {
            let histogram = self.latency.entry(record.event).or_default();
            histogram.count += 1;
            histogram.sum_ms += record.duration_ms;
            for (limit, count) in BUCKETS_MS.iter().zip(&mut histogram.at_most) {
                *count += u64::from(record.duration_ms <= *limit);
            }
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        let mut family = |name: &str, kind: &str, help: &str, samples: Vec<String>| {
            let _ = writeln!(
                text,
                "# HELP gpu_mode_{name} {help}\n# TYPE gpu_mode_{name} {kind}"
            );
            for sample in samples {
                let _ = writeln!(text, "gpu_mode_{name}{sample}");
            }
        };

        let modes = self.modes.iter().flat_map(|(uuid, (minor, seen))| {
            let uuid: String = uuid
                .0
                .chars()
                .filter(|c| c.is_ascii_alphanumeric() || *c == '-')
                .collect();
            ComputeMode::ALL.map(|mode| {
                format!(
                    r#"{{uuid="{uuid}",minor="{minor}",mode="{mode}"}} {}"#,
                    u8::from(mode == *seen)
                )
            })
        });
        family(
            "compute_mode",
            "gauge",
            "1 for the mode that a GPU was in when it was last read.",
            modes.collect(),
        );
        for (name, event, help) in [
            ("applies_total", Event::Apply, "Modes given to jobs."),
            (
                "restores_total",
                Event::Restore,
                "Jobs whose GPUs were put back.",
            ),
            (
                "reclaims_total",
                Event::Reclaim,
                "Jobs whose GPUs were put back without their epilog.",
            ),
            (
                "drifts_total",
                Event::Drift,
                "Times that GPUs were found in a wrong mode and mended.",
            ),
        ] {
            family(
                name,
                "counter",
                help,
                vec![format!(" {}", self.successes.get(&event).unwrap_or(&0))],
            );
        }
        for (name, counts, help) in [
            ("refusals_total", &self.refusals, "Refusals by cause."),
            ("faults_total", &self.faults, "Node faults by cause."),
        ] {
            let sample =
                |(cause, count): (&Cause, &u64)| format!(r#"{{cause="{}"}} {count}"#, cause.name());
            family(name, "counter", help, counts.iter().map(sample).collect());
        }
        let seconds = |milliseconds: u64| milliseconds as f64 / 1000.0;
        let mut samples = Vec::new();
        for (event, histogram) in &self.latency {
            let label = format!(r#"event="{}""#, name_of(event));
            for (limit, count) in BUCKETS_MS.iter().zip(histogram.at_most) {
                samples.push(format!(
                    r#"_bucket{{{label},le="{}"}} {count}"#,
                    seconds(*limit)
                ));
            }
            samples.push(format!(
                r#"_bucket{{{label},le="+Inf"}} {}"#,
                histogram.count
            ));
            samples.push(format!("_sum{{{label}}} {}", seconds(histogram.sum_ms)));
            samples.push(format!("_count{{{label}}} {}", histogram.count));
        }
        family(
            "duration_seconds",
            "histogram",
            "Time that the daemon took for a job.",
            samples,
        );
        text
    }
}
