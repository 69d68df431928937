//! Accounts and QOS, from the controller's own copy of them. Compute nodes often cannot reach
//! slurmdbd, and the controller answers while that is down.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use crate::controller::commands::{Commands, output};

const ROOT: &str = "root";
/// Far more levels than any site has.
const DEPTH_LIMIT: usize = 32;

/// Each account with its parent, which is empty for `root`.
pub type Parents = BTreeMap<String, String>;

/// `NAME(ID)` without its id.
fn name_before_id(text: &str) -> &str {
    text.rsplit_once('(').map_or("", |(name, _)| name)
}

/// An account and its parent. `None` for a user's association, and for any other line.
fn parse_association(line: &str) -> Option<(&str, &str)> {
    let (_, rest) = line.strip_prefix("ClusterName=")?.split_once(" Account=")?;
    let (account, rest) = rest.split_once(" UserName=")?;
    let (_, rest) = rest.strip_prefix(' ')?.split_once(" ParentAccount=")?;
    // Slurm 23.11 put the lineage in the place of `Lft`.
    let end = [" Lineage=", " Lft="]
        .iter()
        .filter_map(|key| rest.find(key))
        .min()?;
    Some((account, name_before_id(&rest[..end])))
}

/// Reads `scontrol --oneliner show assoc_mgr`. An association's comment can add a line but not
/// remove one, so an account that has two is an error.
pub fn parse_parents(text: &str) -> io::Result<Parents> {
    let mut parents = Parents::new();
    for (account, parent) in text.lines().filter_map(parse_association) {
        let earlier = parents.insert(account.to_owned(), parent.to_owned());
        if earlier.is_some() {
            return Err(io::Error::other(format!(
                "scontrol shows the account {account:.80} twice"
            )));
        }
    }
    Ok(parents)
}

fn show(slurm: &dyn Commands, filters: &[&str]) -> io::Result<String> {
    output(
        slurm,
        "scontrol",
        &[&["--oneliner", "show", "assoc_mgr"], filters].concat(),
    )
}

fn parent_of(slurm: &dyn Commands, account: &str) -> io::Result<Option<String>> {
    let text = show(slurm, &["flags=assoc", &format!("accounts={account}")])?;
    Ok(parse_parents(&text)?.remove(account))
}

/// The accounts above this one. One that Slurm does not know has none.
pub fn above(slurm: &dyn Commands, account: &str) -> io::Result<Vec<String>> {
    let mut above = Vec::new();
    let mut current = account.to_ascii_lowercase();
    while current != ROOT && above.len() < DEPTH_LIMIT {
        let Some(parent) = parent_of(slurm, &current)? else {
            break;
        };
        above.push(parent.clone());
        current = parent;
    }
    if current == ROOT {
        return Ok(above);
    }
    if !above.is_empty() {
        return Err(io::Error::other(format!(
            "the controller does not show what is above the account {current}"
        )));
    }
    parent_of(slurm, ROOT)?
        .map(|_| Vec::new())
        .ok_or_else(|| io::Error::other("the controller has no accounts"))
}

/// Empty if the cluster has no slurmdbd.
pub fn all(slurm: &dyn Commands) -> io::Result<Parents> {
    parse_parents(&show(slurm, &["flags=assoc"])?)
}

pub fn all_qos(slurm: &dyn Commands) -> io::Result<BTreeSet<String>> {
    let text = show(slurm, &["flags=qos"])?;
    let name = |line: &str| {
        Some(name_before_id(line.strip_prefix("QOS=")?.split(" UsageRaw=").next()?).to_owned())
    };
    Ok(text.lines().filter_map(name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINES: &str = "\
ClusterName=c Account=root UserName= Partition= Priority=0 ID=1 ParentAccount= Lft=1 DefAssoc=No
ClusterName=c Account=a b UserName= Partition= Priority=0 ID=3 ParentAccount=root(1) Lineage=/a b/
ClusterName=c Account=a b UserName=u(7) Partition= Priority=0 ID=4 ParentAccount=x(3) Lineage=/
";

    #[test]
    fn only_the_accounts_own_associations_count() {
        let expected =
            [("a b", "root"), ("root", "")].map(|(name, parent)| (name.into(), parent.into()));
        assert_eq!(parse_parents(LINES).unwrap(), Parents::from(expected));
    }

    #[test]
    fn a_comment_cannot_move_an_account() {
        let comment = "ClusterName=c Account=a b UserName= Partition= ParentAccount=x(2) Lft=1";
        assert!(parse_parents(&format!("{LINES}{comment}")).is_err());
    }
}
