//! Stores modes and causes by their names. The crate that defines them does without serde.

use gpu_mode_job::cause::Cause;
use gpu_mode_job::mode::{ComputeMode, JobMode};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub trait Named: Copy {
    fn name(self) -> &'static str;
    fn from_name(name: &str) -> Option<Self>;
}

impl Named for JobMode {
    fn name(self) -> &'static str {
        JobMode::name(self)
    }

    fn from_name(name: &str) -> Option<JobMode> {
        name.parse().ok()
    }
}

impl Named for ComputeMode {
    fn name(self) -> &'static str {
        ComputeMode::name(self)
    }

    fn from_name(name: &str) -> Option<ComputeMode> {
        ComputeMode::named(name)
    }
}

impl Named for Cause {
    fn name(self) -> &'static str {
        Cause::name(self)
    }

    fn from_name(name: &str) -> Option<Cause> {
        Some(Cause::named(name))
    }
}

fn parse<T: Named, E: Error>(name: String) -> Result<T, E> {
    T::from_name(&name).ok_or_else(|| E::custom(format!("'{name:.32}' is not a mode")))
}

pub fn serialize<T: Named, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(value.name())
}

pub fn deserialize<'de, T: Named, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    parse(String::deserialize(deserializer)?)
}

pub mod optional {
    use super::*;

    pub fn serialize<T: Named, S: Serializer>(
        value: &Option<T>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        value.map(T::name).serialize(serializer)
    }

    pub fn deserialize<'de, T: Named, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<T>, D::Error> {
        Option::<String>::deserialize(deserializer)?
            .map(parse)
            .transpose()
    }
}
