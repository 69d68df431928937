//! Slurm's range notation: `gpu[01-03,7],login`, `/dev/nvidia[0-3]`, `0-1,3`.

/// More than any cluster has nodes.
const LIMIT: usize = 1 << 17;
const NAME_LIMIT: usize = 256;

/// Splits at the commas that stand outside brackets and parentheses.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0usize;
    list.split(move |c| {
        match c {
            '[' | '(' => depth += 1,
            ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    })
}

/// Each number of `01-03,7`, with the width that it is padded to.
fn padded_numbers(ranges: &str) -> Option<Vec<(u32, usize)>> {
    let number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse::<u32>().ok())?;
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (low, high) = (number(first)?, number(last)?);
        if all.len() + high.checked_sub(low)? as usize >= LIMIT || first.len() > 16 {
            return None;
        }
        all.extend((low..=high).map(|number| (number, first.len())));
    }
    Some(all)
}

pub fn numbers(ranges: &str) -> Option<Vec<u32>> {
    Some(padded_numbers(ranges)?.into_iter().map(|(number, _)| number).collect())
}

/// The names in their written order. `None` if the list is malformed or absurdly long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for mut rest in split(list) {
        let mut names = vec![String::new()];
        while let Some((stem, tail)) = rest.split_once('[') {
            let (ranges, tail) = tail.split_once(']')?;
            let numbers = padded_numbers(ranges)?;
            if all.len() + names.len().checked_mul(numbers.len())? > LIMIT || names[0].len() + stem.len() > NAME_LIMIT {
                return None;
            }
            let grow =
                |name: &String| numbers.iter().map(|(n, width)| format!("{name}{stem}{n:0width$}")).collect::<Vec<_>>();
            (names, rest) = (names.iter().flat_map(grow).collect(), tail);
        }
        if rest.len() > NAME_LIMIT {
            return None;
        }
        all.extend(names.into_iter().map(|name| name + rest));
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_order_and_padding() {
        assert_eq!(expand("g[09-10,7]b,login").unwrap(), ["g09b", "g10b", "g7b", "login"]);
        assert_eq!(expand("r[1-2]n[9-10]").unwrap(), ["r1n9", "r1n10", "r2n9", "r2n10"]);
        assert_eq!(numbers("0-1,3").unwrap(), [0, 1, 3]);
    }

    #[test]
    fn malformed_and_huge_lists_are_not_understood() {
        for list in ["n[", "n[]", "n[3-1]", "n[+1]", "n[0-4000000000]", "a[0-999]b[0-999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
