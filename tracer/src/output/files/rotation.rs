//! Older segments. The file being written keeps its name; the ones before it are numbered upwards,
//! as `capture.000001.jsonl`.

use std::fs;
use std::io;
use std::path::PathBuf;

use super::Target;

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// The most bytes in a segment.
    pub size: u64,
    /// How many segments to keep, the one being written among them.
    pub keep: usize,
}

impl Rotation {
    /// Gives the current file the next number, and deletes the oldest to make room for a new one.
    pub(super) fn shift(self, target: &Target) -> io::Result<()> {
        let mut numbers = numbers(target)?;
        let next = numbers.last().map_or(1, |last| last + 1);
        fs::rename(&target.path, path(target, next))?;
        numbers.push(next);
        let surplus = (numbers.len() + 1).saturating_sub(self.keep);
        numbers
            .iter()
            .take(surplus)
            .try_for_each(|number| fs::remove_file(path(target, *number)))
    }
}

fn path(target: &Target, number: u64) -> PathBuf {
    target
        .folder()
        .join(format!("{}.{number:06}{}", target.stem, target.extension))
}

/// The numbers in use, lowest first. Only six digits count, so that a file that someone named
/// with a date is not taken for a segment and deleted.
fn numbers(target: &Target) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(target.folder())? {
        let name = entry?.file_name();
        let digits = name.to_str().and_then(|name| {
            name.strip_prefix(&target.stem)?
                .strip_prefix('.')?
                .strip_suffix(&target.extension)
        });
        let digits = digits
            .filter(|digits| digits.len() == 6 && digits.bytes().all(|byte| byte.is_ascii_digit()));
        numbers.extend(digits.and_then(|digits| digits.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    if numbers.last() == Some(&999_999) {
        // Out of numbers: start again from the first, in the same order.
        for (number, new) in numbers.iter_mut().zip(1..) {
            fs::rename(path(target, *number), path(target, new))?;
            *number = new;
        }
    }
    Ok(numbers)
}
