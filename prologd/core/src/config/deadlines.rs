//! The deadlines that follow from `nvml_timeout_secs`.

use std::time::Duration;

/// How long a request waits for another one on the same job or GPU.
pub fn queue_limit(nvml_timeout: Duration) -> Duration {
    nvml_timeout * 3 + Duration::from_secs(5)
}

/// How long a request can take: the queue, then a few NVML sessions that each run to their
/// deadline.
pub fn request_limit(nvml_timeout: Duration) -> Duration {
    queue_limit(nvml_timeout) + nvml_timeout * 7 + Duration::from_secs(20)
}
