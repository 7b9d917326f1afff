//! A table between the names in saved files and another set, which serves both directions.

use std::collections::HashMap;

/// How the tensors in saved files make up one of another set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Join {
    /// One below another, all of one height.
    Rows,
    /// The same for each expert, and the experts along a new first dimension.
    Experts,
    /// Along a new first dimension.
    Stacked,
    /// For each key-value head: its query heads, the key and the value.
    HeadGroups,
    /// The same, with each rotated pair of a query or key side by side, where saved files have all
    /// the first halves and then all the second.
    HeadGroupsOfPairs,
    /// One projection whose heads have their pairs side by side.
    Pairs,
}

/// One module, or the start of some names, in both sets. `*` stands for a number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// Its name in the other set.
    pub whole: String,
    /// The names in saved files.
    pub parts: Vec<String>,
    /// How they make it up.
    pub join: Join,
}

/// Where a tensor of saved files lies in the other set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Whole {
    /// The tensor that holds it.
    pub name: String,
    /// Its place among that tensor's parts.
    pub part: usize,
    /// The number of those parts.
    pub parts: usize,
    /// Its index in the first dimension, for [`Join::Experts`].
    pub expert: Option<u32>,
    /// How the parts are put together.
    pub join: Join,
}

/// The tensors of saved files that make up one of the other set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts {
    /// Their names. For [`Join::Experts`], a `*` is left for the expert's number.
    pub names: Vec<String>,
    /// How they are put together.
    pub join: Join,
}

/// What follows a module's name in the tensors that are joined as its weight is. Each is given as a module has
/// it, and as it follows the name of stacked experts.
const JOINED: [(&str, &str); 3] = [
    (".weight_scale_inv", "_scale_inv"),
    (".bias", "_bias"),
    (".weight", ""),
];

/// Links, ready to be looked up from either side. The one that matches most of a name counts.
#[derive(Clone, Debug, Default)]
pub struct NameMap {
    links: Vec<Link>,
    by_whole: HashMap<String, usize>,
    /// The link, and the place among its parts.
    by_part: HashMap<String, (usize, usize)>,
}

impl FromIterator<Link> for NameMap {
    /// Of two links with the same name on one side, the first counts.
    fn from_iter<I: IntoIterator<Item = Link>>(links: I) -> Self {
        let mut map = Self {
            links: links.into_iter().collect(),
            ..Self::default()
        };
        for (number, link) in map.links.iter().enumerate() {
            map.by_whole.entry(link.whole.clone()).or_insert(number);
            for (place, part) in link.parts.iter().enumerate() {
                map.by_part.entry(part.clone()).or_insert((number, place));
            }
        }
        map
    }
}

impl NameMap {
    /// Where a tensor of saved files lies, or `None` if no link covers it.
    ///
    /// # Errors
    /// If its module is joined with others, and it is something that cannot be, such as a packed weight.
    pub fn whole_of(&self, saved: &str) -> Result<Option<Whole>, String> {
        let Some((&(link, part), mut numbers, leaf)) = longest(&self.by_part, saved) else {
            return Ok(None);
        };
        let link = &self.links[link];
        let (mut leaf, mut expert) = (check_leaf(link, leaf)?, None);
        if link.join == Join::Experts {
            let number = numbers.pop().and_then(|number| number.parse().ok());
            expert = Some(number.ok_or("it has no expert's number")?);
            let joined = JOINED.iter().find(|joined| joined.0 == leaf);
            leaf = joined.map_or(leaf, |joined| joined.1);
        }
        let name = numbered(&link.whole, &numbers) + leaf;
        Ok(Some(Whole {
            name,
            part,
            parts: link.parts.len(),
            expert,
            join: link.join,
        }))
    }

    /// What a tensor of the other set is made of, or `None` if no link covers it.
    ///
    /// # Errors
    /// As [`NameMap::whole_of`].
    pub fn parts_of(&self, whole: &str) -> Result<Option<Parts>, String> {
        let is_stack = |link: usize| self.links[link].join == Join::Experts;
        let stack = JOINED.iter().find_map(|&(leaf, ending)| {
            let (link, numbers, rest) = longest(&self.by_whole, whole.strip_suffix(ending)?)?;
            (is_stack(*link) && rest.is_empty()).then_some((link, numbers, leaf))
        });
        let Some((&link, numbers, leaf)) = stack.or_else(|| longest(&self.by_whole, whole)) else {
            return Ok(None);
        };
        let link = &self.links[link];
        let leaf = check_leaf(link, leaf)?;
        let name = |part: &String| numbered(part, &numbers) + leaf;
        let names = link.parts.iter().map(name);
        Ok(Some(Parts {
            names: names.collect(),
            join: link.join,
        }))
    }
}

/// A renamed module takes along whatever is attached to it. One that is joined cannot.
fn check_leaf<'a>(link: &Link, leaf: &'a str) -> Result<&'a str, String> {
    if (link.join == Join::Rows && link.parts.len() == 1)
        || JOINED.iter().any(|joined| joined.0 == leaf)
    {
        return Ok(leaf);
    }
    Err(format!(
        "only weights, biases and fp8 block scales can be joined as {:?} or parted from it",
        link.whole
    ))
}

/// The entry for the most leading components of `name`, the numbers among them, and what follows the match.
fn longest<'a, 'b, T>(
    index: &'a HashMap<String, T>,
    name: &'b str,
) -> Option<(&'a T, Vec<&'b str>, &'b str)> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let star = |part| if is_number(part) { "*" } else { part };
    let starred = Vec::from_iter(name.split('.').map(star)).join(".");
    let (mut key, mut start) = (starred.as_str(), name);
    loop {
        if let Some(found) = index.get(key) {
            let numbers = start.split('.').filter(|part| is_number(part));
            return Some((found, numbers.collect(), &name[start.len()..]));
        }
        key = key.rsplit_once('.')?.0;
        start = start.rsplit_once('.')?.0;
    }
}

/// Puts numbers in place of the first stars.
pub(crate) fn numbered(pattern: &str, numbers: &[&str]) -> String {
    numbers.iter().fold(pattern.to_owned(), |name, number| {
        name.replacen('*', number, 1)
    })
}
