//! Prometheus metrics, as a file for node_exporter's textfile collector. No label holds text from a
//! user.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use gpu_mode_core::audit::{Event, Outcome, Record};
use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{GpuId, Minor, Uuid};
use gpu_mode_core::unanswered;
use gpu_mode_job::mode::ComputeMode;

use crate::nvml::{DriverError, Scan};

const BUCKETS_MS: [u64; 9] = [5, 10, 25, 100, 250, 1000, 2500, 10_000, 60_000];
const SUCCESSES: [(&str, Event, &str); 4] = [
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
];

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS_MS.len()],
    count: u64,
    sum_ms: u64,
}

/// Every series exists from the start, since `increase()` misses the step with which one appears.
pub struct Metrics {
    /// What each GPU was at its last reading. `None` if that failed.
    gpus: BTreeMap<Minor, Option<(Uuid, ComputeMode)>>,
    /// NVML has not started since it was last asked to.
    has_driver_failed: bool,
    successes: BTreeMap<Event, u64>,
    refusals: BTreeMap<Cause, u64>,
    faults: BTreeMap<Cause, u64>,
    latency: BTreeMap<Event, Histogram>,
}

/// What the file tells besides the counts.
pub struct About<'a> {
    pub config_sha256: &'a str,
    pub has_reload_failed: bool,
    pub mps_gpus: usize,
    pub unanswered_requests: u64,
}

/// The file's text as it grows.
#[derive(Default)]
struct Text(String);

impl Text {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP gpu_mode_{name} {help}");
        let _ = writeln!(self.0, "# TYPE gpu_mode_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "gpu_mode_{name} {value}"),
            _ => writeln!(self.0, "gpu_mode_{name}{{{labels}}} {value}"),
        };
    }
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1000.0
}

impl Metrics {
    pub fn new() -> Metrics {
        let (refusals, mut faults): (Vec<Cause>, Vec<Cause>) =
            Cause::all().partition(|cause| cause.is_refusal());
        faults.push(Cause::Internal);
        let zeros = |causes: Vec<Cause>| causes.into_iter().map(|cause| (cause, 0)).collect();
        Metrics {
            gpus: BTreeMap::new(),
            has_driver_failed: false,
            successes: BTreeMap::new(),
            refusals: zeros(refusals),
            faults: zeros(faults),
            latency: [Event::Apply, Event::Restore]
                .map(|event| (event, Histogram::default()))
                .into(),
        }
    }

    pub fn saw(&mut self, gpu: &GpuId, mode: ComputeMode) {
        self.has_driver_failed = false;
        // It may have had another minor number.
        self.gpus
            .retain(|_, seen| seen.as_ref().is_none_or(|(uuid, _)| *uuid != gpu.uuid));
        self.gpus.insert(gpu.minor, Some((gpu.uuid.clone(), mode)));
    }

    pub fn missed(&mut self, minor: Minor) {
        self.gpus.insert(minor, None);
    }

    /// NVML has not started.
    pub fn missed_all(&mut self) {
        self.gpus.values_mut().for_each(|seen| *seen = None);
        self.has_driver_failed = true;
    }

    pub fn scanned(&mut self, scan: Result<&Scan, &DriverError>) {
        match scan {
            Ok(scan) => scan
                .unlisted
                .iter()
                .for_each(|(minor, _)| self.missed(*minor)),
            Err(_) => self.missed_all(),
        }
    }

    /// Forgets the GPUs that are no longer there.
    pub fn keep_only(&mut self, is_present: impl Fn(Minor) -> bool) {
        self.gpus.retain(|minor, _| is_present(*minor));
    }

    pub fn count(&mut self, record: &Record) {
        let cause = record.cause.unwrap_or(Cause::Internal);
        let counter = match record.result {
            Outcome::Ok => self.successes.entry(record.event).or_default(),
            Outcome::Refused => self.refusals.entry(cause).or_default(),
            Outcome::Failed => self.faults.entry(cause).or_default(),
        };
        *counter += 1;
        if let Some(histogram) = self.latency.get_mut(&record.event) {
            histogram.count += 1;
            histogram.sum_ms += record.duration_ms;
            for (limit, count) in BUCKETS_MS.iter().zip(&mut histogram.at_most) {
                *count += u64::from(record.duration_ms <= *limit);
            }
        }
    }

    pub fn render(&self, about: &About<'_>) -> String {
        let mut text = Text::default();
        self.render_gpus(&mut text);
        text.family("mps_gpus", "gauge", "GPUs that jobs hold with mps.");
        text.sample("mps_gpus", "", about.mps_gpus);
        self.render_counts(&mut text);
        self.render_latency(&mut text);
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        text.family(
            "written_timestamp_seconds",
            "gauge",
            "When prologd wrote this file.",
        );
        text.sample("written_timestamp_seconds", "", now.as_secs());
        text.family(
            "config_info",
            "gauge",
            "The configuration that prologd has loaded.",
        );
        text.sample(
            "config_info",
            &format!(r#"sha256="{}""#, about.config_sha256),
            1,
        );
        text.family(
            "config_reload_failed",
            "gauge",
            "1 if the last reload was turned down.",
        );
        text.sample(
            "config_reload_failed",
            "",
            u8::from(about.has_reload_failed),
        );
        text.0 + &unanswered::metric(about.unanswered_requests)
    }

    fn render_gpus(&self, text: &mut Text) {
        text.family(
            "compute_mode",
            "gauge",
            "1 for the mode that a GPU was in when it was last read.",
        );
        for (minor, seen) in &self.gpus {
            let Some((uuid, seen)) = seen else { continue };
            let uuid: String = uuid
                .0
                .chars()
                .filter(|c| c.is_ascii_alphanumeric() || *c == '-')
                .collect();
            for mode in ComputeMode::ALL {
                let labels = format!(r#"uuid="{uuid}",minor="{minor}",mode="{mode}""#);
                text.sample("compute_mode", &labels, u8::from(mode == *seen));
            }
        }
        text.family(
            "driver_failed",
            "gauge",
            "1 if NVML did not start when it was last asked to.",
        );
        text.sample("driver_failed", "", u8::from(self.has_driver_failed));
        text.family(
            "gpu_unreadable",
            "gauge",
            "1 if the last reading of a GPU failed.",
        );
        for (minor, seen) in &self.gpus {
            text.sample(
                "gpu_unreadable",
                &format!(r#"minor="{minor}""#),
                u8::from(seen.is_none()),
            );
        }
    }

    fn render_counts(&self, text: &mut Text) {
        for (name, event, help) in SUCCESSES {
            text.family(name, "counter", help);
            text.sample(name, "", self.successes.get(&event).unwrap_or(&0));
        }
        for (name, counts, help) in [
            ("refusals_total", &self.refusals, "Refusals by cause."),
            ("faults_total", &self.faults, "Node faults by cause."),
        ] {
            text.family(name, "counter", help);
            for (cause, count) in counts {
                text.sample(name, &format!(r#"cause="{cause}""#), count);
            }
        }
    }

    fn render_latency(&self, text: &mut Text) {
        text.family(
            "duration_seconds",
            "histogram",
            "Time that the daemon took for a job.",
        );
        for (event, histogram) in &self.latency {
            let label = format!(r#"event="{event}""#);
            for (limit, count) in BUCKETS_MS.iter().zip(histogram.at_most) {
                let labels = format!(r#"{label},le="{}""#, seconds(*limit));
                text.sample("duration_seconds_bucket", &labels, count);
            }
            text.sample(
                "duration_seconds_bucket",
                &format!(r#"{label},le="+Inf""#),
                histogram.count,
            );
            text.sample("duration_seconds_sum", &label, seconds(histogram.sum_ms));
            text.sample("duration_seconds_count", &label, histogram.count);
        }
    }
}
