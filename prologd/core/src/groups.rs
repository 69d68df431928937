//! Users and their groups, from the node's name service.

use std::ffi::CString;
use std::sync::mpsc;
use std::time::Duration;

use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

/// A look-up has no deadline of its own, and can wait for good on a directory server.
const LOOK_UP_LIMIT: Duration = Duration::from_secs(10);

/// By default, none is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Groups {
    /// Names and numbers.
    pub known: Vec<String>,
    /// Not if the name service has failed, does not know the user, or was not asked.
    pub are_all: bool,
}

/// A look-up that is too late is left in its thread, which ends with the process.
fn in_time<T: Send + 'static>(look_up: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(look_up()).is_ok())
        .ok()?;
    answer.recv_timeout(LOOK_UP_LIMIT).ok()
}

fn look_up_groups(user: &str, primary: Gid) -> Groups {
    // For a user that it cannot look up, getgrouplist gives the primary group and no error.
    let is_known = matches!(User::from_name(user), Ok(Some(_)));
    let listed = getgrouplist(&CString::new(user).unwrap_or_default(), primary);
    let mut groups = Groups {
        known: Vec::new(),
        are_all: is_known && listed.is_ok(),
    };
    for gid in listed.unwrap_or_else(|_| vec![primary]) {
        match Group::from_gid(gid) {
            Ok(group) => groups.known.extend(group.map(|group| group.name)),
            Err(_) => groups.are_all = false,
        }
        groups.known.push(gid.to_string());
    }
    groups
}

pub fn of(user: &str, primary: u32) -> Groups {
    let user = user.to_owned();
    in_time(move || look_up_groups(&user, Gid::from_raw(primary))).unwrap_or_default()
}

pub fn user_name(uid: u32) -> Option<String> {
    let user = in_time(move || User::from_uid(Uid::from_raw(uid)))?;
    Some(user.ok()??.name)
}
