//! Which of a model's classes each folder is.
//!
//! A model does not name its classes. So every usual numbering of the folders is a candidate, the
//! number of the model's classes rules some out, and those that are left must agree.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

const LIST_THEM: &str =
    "give --labels a text file with each class's folder on a line, in the model's order";

pub(crate) struct ClassOrder {
    /// The names of the folders that hold samples.
    folders: Vec<String>,
    /// Whether the user gave the only candidate.
    is_listed: bool,
    /// At least one.
    candidates: Vec<Numbering>,
    /// Why the model must show how many classes it has, if it must.
    doubt: Option<String>,
}

/// One way to give the folders their classes.
pub(crate) struct Numbering {
    /// For messages, as in "class 3 by {rule}".
    pub rule: &'static str,
    /// Each folder's class.
    pub classes: Vec<usize>,
    /// How many classes the model must have, or `None` if it only needs enough.
    pub count: Option<usize>,
}

impl ClassOrder {
    pub(super) fn listed(folders: Vec<String>, list: Numbering, doubt: Option<String>) -> Self {
        Self { folders, is_listed: true, candidates: vec![list], doubt }
    }

    /// `folders` are sorted. An `empty` one may be a stray, and a stray could hide that a class has no
    /// folder. So it counts as a class only if its name fills a gap in the others' numbers.
    pub(super) fn from_names(folders: Vec<String>, mut empty: Vec<String>) -> Self {
        let as_numbers =
            Option::<Vec<usize>>::from_iter(folders.iter().map(|name| name.parse().ok()));
        let form = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
        let forms = HashSet::<String>::from_iter(folders.iter().map(|name| form(name)));
        empty.retain(|name| forms.contains(&form(name)));
        let mut all = [folders.clone(), empty].concat();
        all.sort();
        let counted = |names: &[String]| {
            counted_from_zero(&Option::<Vec<_>>::from_iter(
                names.iter().map(|name| number_in(name)),
            )?)
        };

        let mut candidates = Vec::new();
        for names in [&folders].into_iter().chain(counted(&all).map(|_| &all)) {
            let count = Some(names.len());
            let places =
                Vec::from_iter(folders.iter().filter_map(|name| names.binary_search(name).ok()));
            let counted = counted(names).map(|numbers| {
                let classes = places.iter().map(|&place| numbers[place]).collect();
                Numbering { rule: "the order of their numbers", classes, count }
            });
            candidates.push(Numbering {
                rule: "the sorted order of their names",
                classes: places,
                count,
            });
            candidates.extend(counted);
        }
        candidates.extend(as_numbers.map(|classes| Numbering {
            rule: "their names as numbers",
            classes,
            count: None,
        }));
        Self { folders, is_listed: false, candidates, doubt: None }
    }

    /// The one numbering for a model with so many classes, or for one that does not show how many.
    pub(crate) fn resolve(&self, classes: Option<usize>) -> Result<Numbering> {
        if let (None, Some(doubt)) = (classes, &self.doubt) {
            bail!(
                "{doubt}, and the model gives no scores to count its classes by; --fetch can name them"
            );
        }
        let mut fitting =
            self.candidates.iter().filter(|one| classes.is_none_or(|count| one.fits(count)));
        let Some(first) = fitting.next() else {
            let (classes, count) = (classes.unwrap_or(0), self.candidates[0].count.unwrap_or(0));
            if self.is_listed {
                bail!(
                    "the model has {classes} classes, but --labels lists {count}; it must have a line for each class, and no other"
                );
            }
            bail!(
                "the model has {classes} classes, but {count} folders hold samples, so their classes are in doubt; {LIST_THEM}"
            );
        };
        let mut count = first.count;
        for other in fitting {
            for (name, (a, b)) in self.folders.iter().zip(first.classes.iter().zip(&other.classes))
            {
                ensure!(
                    a == b,
                    "the order of the classes is in doubt: the folder {name:?} is class {a} by {}, but {b} by {}; {LIST_THEM}",
                    first.rule,
                    other.rule
                );
            }
            count = count.zip(other.count).map(|(a, b)| a.max(b));
        }
        Ok(Numbering { rule: first.rule, classes: first.classes.clone(), count })
    }
}

impl Numbering {
    fn fits(&self, classes: usize) -> bool {
        self.count.is_none_or(|count| count == classes)
            && self.classes.iter().all(|&class| class < classes)
    }
}

/// The only number in a name such as `class_10`.
fn number_in(name: &str) -> Option<usize> {
    name.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().ok()
}

/// If the numbers count up from 0 or from 1, in any order, gives them as counted from 0.
pub(super) fn counted_from_zero(numbers: &[usize]) -> Option<Vec<usize>> {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    let first = *sorted.first().filter(|&&first| first <= 1)?;
    let counts_up = sorted.into_iter().eq(first..first + numbers.len());
    counts_up.then(|| numbers.iter().map(|number| number - first).collect())
}
