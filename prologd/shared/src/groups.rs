//! A user's groups, from the node's name service.

use std::ffi::CString;

use nix::unistd::{Gid, Group, User, getgrouplist};

#[derive(Clone, Debug, Default)]
pub struct Groups {
    /// Names and numbers.
    pub known: Vec<String>,
    /// The name service has failed, or does not know the user.
    pub may_be_more: bool,
}

pub fn of(user: &str, primary: u32) -> Groups {
    let primary = Gid::from_raw(primary);
    // For a user that it cannot look up, getgrouplist gives the primary group and no error.
    let is_known = matches!(User::from_name(user), Ok(Some(_)));
    let listed = getgrouplist(&CString::new(user).unwrap_or_default(), primary);
    let mut groups = Groups {
        known: Vec::new(),
        may_be_more: !is_known || listed.is_err(),
    };
    for gid in listed.unwrap_or_else(|_| vec![primary]) {
        match Group::from_gid(gid) {
            Ok(group) => groups.known.extend(group.map(|group| group.name)),
            Err(_) => groups.may_be_more = true,
        }
        groups.known.push(gid.to_string());
    }
    groups
}
