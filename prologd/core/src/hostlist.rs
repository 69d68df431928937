//! Slurm's range notation: `gpu[01-03,7],login`, `/dev/nvidia[0-3]`, `0-1,3`.

use std::collections::BTreeSet;

/// No longer list is spelled out. One of any size can be searched.
const LIMIT: usize = 1 << 12;
const PATH_LIMIT: usize = 4096;

/// `01-03`, whose numbers are padded to the width of the first.
struct Range {
    low: u64,
    high: u64,
    width: usize,
}

/// One item of a list, such as `r[1-2]n[1,5]-ib`.
struct Pattern<'a> {
    /// Each pair of brackets, with the text before it.
    brackets: Vec<(&'a str, Vec<Range>)>,
    tail: &'a str,
}

/// As for Slurm, spaces or a plus sign may come first.
fn number(text: &str) -> Option<u64> {
    text.trim_start().parse().ok()
}

impl Range {
    fn parse(text: &str) -> Option<Range> {
        let (first, last) = match text.split_once('-') {
            None => (text, text),
            Some((first, "")) => (first, first),
            Some(ends) => ends,
        };
        let range = Range {
            low: number(first)?,
            high: number(last)?,
            width: first.len(),
        };
        (range.low <= range.high).then_some(range)
    }

    fn spell(&self, number: u64) -> String {
        let digits = number.to_string();
        "0".repeat(self.width.saturating_sub(digits.len())) + &digits
    }

    fn has(&self, digits: &str) -> bool {
        number(digits).is_some_and(|number| {
            (self.low..=self.high).contains(&number) && self.spell(number) == digits
        })
    }
}

fn ranges(text: &str) -> Option<Vec<Range>> {
    text.split(',').map(Range::parse).collect()
}

/// Each number of the ranges as it is written. `None` if there are too many.
fn spell_out(ranges: &[Range]) -> Option<Vec<String>> {
    let all = ranges
        .iter()
        .flat_map(|range| (range.low..=range.high).map(|number| range.spell(number)));
    let all: Vec<String> = all.take(LIMIT + 1).collect();
    (all.len() <= LIMIT).then_some(all)
}

impl Pattern<'_> {
    fn parse(item: &str) -> Option<Pattern<'_>> {
        let mut pattern = Pattern {
            brackets: Vec::new(),
            tail: item,
        };
        while let Some((before, rest)) = pattern.tail.split_once('[') {
            let (inside, after) = rest.split_once(']')?;
            pattern.brackets.push((before, ranges(inside)?));
            pattern.tail = after;
        }
        Some(pattern)
    }

    fn matches(&self, name: &str) -> bool {
        // Digits can follow a bracket, so there may be several ways to have come this far.
        let mut remainders = BTreeSet::from([name]);
        for (before, ranges) in &self.brackets {
            let mut next = BTreeSet::new();
            for rest in remainders
                .iter()
                .filter_map(|rest| rest.strip_prefix(before))
            {
                for length in 1..=rest.bytes().take_while(u8::is_ascii_digit).count() {
                    let (digits, after) = rest.split_at(length);
                    if ranges.iter().any(|range| range.has(digits)) {
                        next.insert(after);
                    }
                }
            }
            remainders = next;
        }
        remainders.contains(self.tail)
    }

    fn expand(&self) -> Option<Vec<String>> {
        let mut names = vec![String::new()];
        for (before, ranges) in &self.brackets {
            let numbers = spell_out(ranges)?;
            if names.len() * numbers.len() > LIMIT {
                return None;
            }
            let mut longer = Vec::new();
            for name in &names {
                longer.extend(
                    numbers
                        .iter()
                        .map(|number| format!("{name}{before}{number}")),
                );
            }
            names = longer;
        }
        Some(names.into_iter().map(|name| name + self.tail).collect())
    }
}

/// The items of a list, which commas or spaces outside brackets part.
fn patterns(list: &str) -> Option<Vec<Pattern<'_>>> {
    let mut items = Vec::new();
    let mut start = 0;
    let mut in_brackets = false;
    for (at, c) in list.char_indices() {
        match c {
            '[' => in_brackets = true,
            ']' => in_brackets = false,
            ',' | ' ' | '\t' if !in_brackets => {
                items.push(&list[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    items.push(&list[start..]);
    items
        .into_iter()
        .filter(|item| !item.is_empty())
        .map(Pattern::parse)
        .collect()
}

/// Whether a list of nodes has this one. `None` if the list is malformed.
pub fn contains(list: &str, name: &str) -> Option<bool> {
    Some(patterns(list)?.iter().any(|pattern| pattern.matches(name)))
}

/// The numbers of a list such as `0-1,3`.
pub fn numbers(list: &str) -> Option<Vec<u32>> {
    spell_out(&ranges(list)?)?
        .iter()
        .map(|number| number.parse().ok())
        .collect()
}

/// The names of a list, in their written order. `None` if it is malformed or absurdly long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    if list.len() > PATH_LIMIT {
        return None;
    }
    let mut all = Vec::new();
    for pattern in patterns(list)? {
        all.extend(pattern.expand()?);
        if all.len() > LIMIT {
            return None;
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_order_and_padding() {
        assert_eq!(
            expand("g[09-10,7]b,login").unwrap(),
            ["g09b", "g10b", "g7b", "login"]
        );
        assert_eq!(
            expand("r[1-2]n[9-10]").unwrap(),
            ["r1n9", "r1n10", "r2n9", "r2n10"]
        );
        assert_eq!(numbers("0-1,3").unwrap(), [0, 1, 3]);
    }

    #[test]
    fn a_node_is_found_in_a_list_of_any_size() {
        for (list, name, expected) in [
            ("n[0-4000000000]", "n123456789", true),
            ("a[0-999]b[0-999]", "a999b0", true),
            (
                "gpu[20261225000001-20261225000002]",
                "gpu20261225000002",
                true,
            ),
            ("n[1-12][3-4]5", "n1245", true),
            ("n[08-10]", "n9", false),
            ("n[8-10]", "n09", false),
            ("n[1-2]", "n1-ib", false),
            ("", "n1", false),
        ] {
            assert_eq!(contains(list, name), Some(expected), "{name} in {list}");
        }
    }

    #[test]
    fn malformed_lists_are_not_understood_and_huge_ones_not_spelled_out() {
        for list in ["n[", "n[]", "n[3-1]", "n[x]"] {
            assert_eq!((expand(list), contains(list, "n1")), (None, None), "{list}");
        }
        for list in ["n[0-4000000000]", "a[0-999]b[0-999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
