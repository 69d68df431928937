//! Turns the file's bytes into a [`Config`], or into every mistake with its line.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use gpu_mode_job::text::printable;
use serde::Serialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Config;
use crate::config::Sees;
use crate::policy::{Coverage, Fact, Rule, USUALLY_ALLOWED};
use crate::util::join;
use gpu_mode_job::mode::JobMode;

pub const KEYS: [&str; 7] = [
    "baseline",
    "nvml_timeout_secs",
    "nvml_sees",
    "audit_path",
    "metrics_path",
    "slurm_prefix",
    "rule",
];

/// Each [`Fact`] that has names is a key by itself.
pub fn rule_keys() -> Vec<&'static str> {
    let others = [
        "min_gpus",
        "max_gpus",
        "min_job_gpus",
        "max_job_gpus",
        "default",
        "allow",
        "message",
    ];
    Fact::named().map(Fact::key).chain(others).collect()
}

const MISTAKES_SHOWN: usize = 50;
const MESSAGE_LIMIT: usize = 400;
/// In characters. With the rest of a refusal, this fits what the helper can tell the plugin.
const RULE_MESSAGE_LIMIT: usize = 300;
/// A rule is compared with this many of the first ones, to see if it can ever apply. Comparing all
/// with all would take minutes for the largest file.
const RULES_COMPARED: usize = 100;

/// With [`super::deadlines::request_limit`], this keeps the longest request under the plugin's own
/// limit.
const TIMEOUT_SECS: RangeInclusive<u32> = 1..=600;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mistake {
    pub line: usize,
    pub message: String,
}

impl Mistake {
    pub fn at(&self, path: &Path) -> String {
        format!("{}: line {}: {}", path.display(), self.line, self.message)
    }
}

type Value<'a> = Spanned<DeValue<'a>>;

/// The text, however an editor saved it. Bytes that are not UTF-8 are harmless in a comment;
/// [`string`] rejects them.
fn decode(bytes: &[u8]) -> String {
    // This goes by a byte-order mark if there is one.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn string(value: &DeValue<'_>) -> Result<String, String> {
    match value.as_str().map(str::trim) {
        None => Err(format!(
            "expected text in quotes, found a value of type {}",
            value.type_str()
        )),
        Some("") => Err("is empty".to_owned()),
        Some(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err("is not UTF-8; save the file so".to_owned())
        }
        Some(text) => Ok(text.to_owned()),
    }
}

fn number(value: &DeValue<'_>, range: RangeInclusive<u32>) -> Result<u32, String> {
    let integer = value.as_integer();
    let integer = integer.ok_or(format!(
        "expected a whole number, found a value of type {}",
        value.type_str()
    ))?;
    let number = u32::from_str_radix(integer.as_str(), integer.radix())
        .ok()
        .filter(|number| range.contains(number));
    number.ok_or(format!("must be from {} to {}", range.start(), range.end()))
}

fn path(value: &DeValue<'_>) -> Result<String, String> {
    Some(string(value)?)
        .filter(|path| path.starts_with('/'))
        .ok_or("must be an absolute path".to_owned())
}

fn mode(value: &DeValue<'_>) -> Result<JobMode, String> {
    string(value)?.parse().map_err(|bad| format!("{bad}"))
}

fn baseline(value: &DeValue<'_>) -> Result<Option<JobMode>, String> {
    let text = string(value)?;
    match text.parse() {
        Ok(mode) if USUALLY_ALLOWED.contains(&mode) => Ok(Some(mode)),
        _ if text.eq_ignore_ascii_case("keep") => Ok(None),
        _ => Err(format!("'{text}' is not one of keep, p2p, exclusive")),
    }
}

fn sees(value: &DeValue<'_>) -> Result<Sees, String> {
    match string(value)?.to_ascii_lowercase().as_str() {
        "own" => Ok(Sees::Own),
        "all" => Ok(Sees::All),
        other => Err(format!("'{other}' is not one of own, all")),
    }
}

fn list<T>(
    value: &DeValue<'_>,
    item: fn(&DeValue<'_>) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    match value.as_array() {
        Some(items) => items.iter().map(|value| item(value.get_ref())).collect(),
        None => Ok(vec![item(value)?]),
    }
}

fn names(value: &DeValue<'_>, fact: Fact) -> Result<Vec<String>, String> {
    let name = |value: &DeValue<'_>| match value {
        DeValue::Integer(_) => number(value, 0..=u32::MAX).map(|id| id.to_string()),
        _ => string(value),
    };
    let names = list(value, name)?;
    match names.iter().find(|name| name.contains([',', '*'])) {
        Some(name) => Err(format!(
            "'{name}' can never match; list exact names, as in [\"a\", \"b\"]"
        )),
        None if names.is_empty() => {
            Err("is an empty list, so this rule can never apply".to_owned())
        }
        None => Ok(names.iter().map(|name| fact.normalise(name)).collect()),
    }
}

/// A refusal is one line, so a text over several is joined.
fn rule_message(value: &DeValue<'_>) -> Result<String, String> {
    let text = join(string(value)?.split_whitespace(), " ");
    if text.chars().count() > RULE_MESSAGE_LIMIT {
        return Err(format!("is longer than {RULE_MESSAGE_LIMIT} characters"));
    }
    Ok(printable(&text))
}

/// `key` is one of [`rule_keys`].
fn set_key(rule: &mut Rule, key: &str, value: &DeValue<'_>) -> Result<(), String> {
    if let Some(fact) = Fact::named().find(|fact| fact.key() == key) {
        rule.names.insert(fact, names(value, fact)?);
        return Ok(());
    }
    let count = || number(value, 0..=u32::MAX);
    match key {
        "min_gpus" => rule.gpus.min = count()?,
        "max_gpus" => rule.gpus.max = count()?,
        "min_job_gpus" => rule.job_gpus.min = count()?,
        "max_job_gpus" => rule.job_gpus.max = count()?,
        "message" => rule.message = Some(rule_message(value)?),
        "default" => rule.default = Some(mode(value)?),
        _ => rule.allow = list(value, mode)?,
    }
    Ok(())
}

struct Reader {
    /// The offsets of the text's newlines.
    line_ends: Vec<usize>,
    mistakes: Vec<Mistake>,
}

impl Reader {
    fn new(text: &str) -> Reader {
        Reader {
            line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
            mistakes: Vec::new(),
        }
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|end| *end < offset)
    }

    fn report(&mut self, offset: usize, message: &str) {
        self.mistakes.push(Mistake {
            line: self.line(offset),
            message: printable(&format!("{message:.MESSAGE_LIMIT$}")),
        });
    }

    /// In the order of their lines. The daemon passes them on in one message, so there is a limit.
    fn into_mistakes(mut self) -> Vec<Mistake> {
        self.mistakes.sort_by_key(|mistake| mistake.line);
        if self.mistakes.len() > MISTAKES_SHOWN + 1 {
            let rest = self.mistakes.split_off(MISTAKES_SHOWN);
            let message = format!("there are {} more mistakes from here on", rest.len());
            self.mistakes.push(Mistake {
                line: rest[0].line,
                message,
            });
        }
        self.mistakes
    }

    /// Passes each key of `table` to `take`, after checking that it is `known`.
    fn keys(
        &mut self,
        table: &DeTable<'_>,
        known: &[&str],
        mut take: impl FnMut(&str, &DeValue<'_>) -> Result<(), String>,
    ) {
        for (key, value) in table {
            let (name, offset) = (key.get_ref().as_ref(), key.span().start);
            if known.contains(&name) {
                take(name, value.get_ref())
                    .unwrap_or_else(|fault| self.report(offset, &format!("{name}: {fault}")));
            } else if KEYS.contains(&name) {
                self.report(
                    offset,
                    &format!("'{name}' is not a key of a rule; move it above the first [[rule]]"),
                );
            } else {
                self.report(
                    offset,
                    &format!(
                        "unknown key '{name}'; the keys here are {}",
                        known.join(", ")
                    ),
                );
            }
        }
    }

    fn rule(&mut self, value: &Value<'_>, earlier: &[(usize, Coverage)]) -> Option<Rule> {
        let Some(table) = value.get_ref().as_table() else {
            self.report(
                value.span().start,
                "rule: start each rule with a line [[rule]]",
            );
            return None;
        };
        let mut rule = Rule::default();
        let before = self.mistakes.len();
        self.keys(table, &rule_keys(), |key, value| {
            set_key(&mut rule, key, value)
        });
        let fault = if self.mistakes.len() > before {
            return None;
        } else if rule.fits_no_count() {
            "this rule can never apply: no job with a GPU fits its counts of GPUs".to_owned()
        } else if let Some((line, _)) = earlier.iter().find(|(_, first)| first.covers(&rule)) {
            format!(
                "this rule can never apply: the rule on line {line} takes all its jobs; put this \
                 one first"
            )
        } else if let Some(default) = rule.default.filter(|default| !rule.allow.contains(default)) {
            format!("this rule's default, {default}, is missing from its allow list")
        } else {
            return Some(rule);
        };
        self.report(value.span().start, &fault);
        None
    }
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Config, Vec<Mistake>> {
        let text = decode(bytes);
        let mut reader = Reader::new(&text);
        let table = match DeTable::parse(&text) {
            Ok(table) => table.into_inner(),
            Err(error) => {
                let offset = error.span().map_or(0, |span| span.start);
                let line = text
                    .lines()
                    .nth(reader.line(offset) - 1)
                    .unwrap_or_default()
                    .trim();
                reader.report(offset, &format!("{}, in `{line:.80}`", error.message()));
                return Err(reader.mistakes);
            }
        };

        let mut config = Config::default();
        reader.keys(&table, &KEYS, |key, value| {
            match key {
                "baseline" => config.policy.baseline = baseline(value)?,
                "nvml_timeout_secs" => {
                    config.nvml_timeout = Duration::from_secs(number(value, TIMEOUT_SECS)?.into())
                }
                "nvml_sees" => config.nvml_sees = sees(value)?,
                "audit_path" => config.audit_path = path(value)?,
                "metrics_path" => config.metrics_path = Some(path(value)?),
                "slurm_prefix" => config.slurm_prefix = Some(path(value)?.into()),
                _ if value.is_array() => {}
                _ => {
                    return Err(
                        "start each rule with a line [[rule]], in double brackets".to_owned()
                    );
                }
            }
            Ok(())
        });
        let mut earlier = Vec::new();
        for value in table
            .get("rule")
            .and_then(|rules| rules.get_ref().as_array())
            .into_iter()
            .flatten()
        {
            let Some(rule) = reader.rule(value, &earlier) else {
                continue;
            };
            if earlier.len() < RULES_COMPARED {
                earlier.push((reader.line(value.span().start), Coverage::of(&rule)));
            }
            config.policy.rules.push(rule);
        }

        if reader.mistakes.is_empty() {
            Ok(config)
        } else {
            Err(reader.into_mistakes())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_file_changes_no_default_and_its_examples_are_valid() {
        let shipped = include_str!("../../../../config/prologd.toml");
        assert_eq!(Config::parse(shipped.as_bytes()), Ok(Config::default()));
        let uncommented: String = shipped
            .lines()
            .filter(|line| !line.starts_with("# "))
            .map(|line| line.replacen('#', "", 1) + "\n")
            .collect();
        assert!(
            Config::parse(uncommented.as_bytes())
                .unwrap()
                .policy
                .has_default()
        );
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let clean = Config::parse(
            b"baseline = \"exclusive\"\n[[rule]]\npartition = [\"gpu\"]\nallow = [\"p2p\"]\n",
        );
        let typed =
            "\u{feff}baseline = \"Exclusive\"\r\n[[rule]]\r\npartition = \"gpu \"\r\nallow = 'P2P'";
        let utf16: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1_comment = [typed.as_bytes(), b" # caf\xe9"].concat();
        for bytes in [typed.as_bytes(), &utf16, &latin1_comment] {
            assert_eq!(Config::parse(bytes).unwrap(), clean.clone().unwrap());
        }
    }

    #[test]
    fn a_flood_of_mistakes_is_cut_short() {
        let long_key = "k".repeat(100_000);
        let keys: String = (0..100_000).map(|number| format!("{number}=1\n")).collect();
        let mistakes = Config::parse(format!("{long_key}=1\n{keys}").as_bytes()).unwrap_err();
        assert!(
            mistakes
                .iter()
                .all(|mistake| mistake.message.len() <= MESSAGE_LIMIT)
        );
        let last = Mistake {
            line: 51,
            message: "there are 99951 more mistakes from here on".into(),
        };
        assert_eq!(mistakes[MISTAKES_SHOWN..], [last]);
    }

    #[test]
    fn each_mistake_comes_with_its_line() {
        for (text, line, part) in [
            ("\nbasline = 'keep'", 2, "unknown key 'basline'"),
            ("baseline = 'prohibited'", 1, "keep, p2p, exclusive"),
            ("\n\nbaseline = exclusive", 3, "baseline = exclusive"),
            (
                "nvml_timeout_secs = '60'",
                1,
                "nvml_timeout_secs: expected a whole number",
            ),
            ("nvml_timeout_secs = 0", 1, "from 1 to 600"),
            ("audit_path = 'audit.log'", 1, "absolute"),
            ("[rule]\nuser = 'a'", 1, "double brackets"),
            ("[[rule]]\nwckey = 'a'", 2, "unknown key 'wckey'"),
            ("[[rule]]\nbaseline = 'p2p'", 2, "above the first"),
            ("[[rule]]\nuser = []", 2, "never apply"),
            ("[[rule]]\npartition = 'a,b'", 2, "never match"),
            (
                "[[rule]]\nallow = ['p2p', 'mig']",
                2,
                "'mig' is not a GPU mode",
            ),
            ("\n[[rule]]\nmin_gpus = 3\nmax_gpus = 2", 2, "never apply"),
            ("[[rule]]\nmax_gpus = 0", 1, "never apply"),
            (
                "[[rule]]\nmin_gpus = 1\n[[rule]]\nuser = 'a'",
                3,
                "rule on line 1",
            ),
            ("[[rule]]\ndefault = 'prohibited'", 1, "allow list"),
        ] {
            let mistakes = Config::parse(text.as_bytes()).unwrap_err();
            assert!(
                matches!(&mistakes[..], [one] if one.line == line && one.message.contains(part)),
                "{mistakes:?}"
            );
        }
    }
}
