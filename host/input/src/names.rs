//! Suggestions for misspelt names.

/// The known name that `given` most likely stands for, if one is close.
pub fn did_you_mean<'a>(given: &str, known: &[&'a str]) -> Option<&'a str> {
    let plain = |name: &str| {
        name.trim()
            .chars()
            .take(64)
            .collect::<String>()
            .to_lowercase()
            .replace('_', "-")
    };
    let given = plain(given);
    let distance = |name: &&str| strsim::damerau_levenshtein(&given, &plain(name));
    let names = known.iter().copied();
    let misspelt = names
        .clone()
        .min_by_key(distance)
        .filter(|name| distance(name) <= name.len().div_ceil(3).min(3));
    let shortened = names
        .filter(|name| given.len() > 1 && plain(name).contains(&given))
        .min_by_key(distance);
    shortened.or(misspelt)
}

/// A message such as `unknown preset "h10"; did you mean "h100"?`, or one that lists the choices.
pub fn unknown_name(what: &str, given: &str, known: &[&str]) -> String {
    let shown: String = given.chars().take(80).collect();
    match did_you_mean(given, known) {
        Some(name) => format!("unknown {what} {shown:?}; did you mean {name:?}?"),
        None => format!(
            "unknown {what} {shown:?}; expected one of {}",
            known.join(", ")
        ),
    }
}
