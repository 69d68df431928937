//! What the daemon, the helper and the admin commands share: the stored formats, the protocol and
//! the site's rules.

#![forbid(unsafe_code)]

pub mod allocation;
pub mod audit;
pub mod cause;
pub mod client;
pub mod config;
pub mod consequence;
pub mod devices;
#[cfg(any(test, feature = "examples"))]
pub mod examples;
pub mod gpu;
pub mod groups;
pub mod hostlist;
pub mod ledger;
pub mod logging;
pub mod node;
pub mod owner;
pub mod policy;
pub mod problem;
pub mod protocol;
pub mod unanswered;
pub mod util;
