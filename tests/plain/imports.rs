//! Which file of src/ may name which. Unit tests are left out, since they see their whole module.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::checkout;

/// Texts by the path of their module, such as `node::status`. The crate's root is the empty path.
type Sources = BTreeMap<String, String>;

fn sources() -> Sources {
    fn add(folder: &Path, module: &str, sources: &mut Sources) {
        for entry in std::fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let name = match path.file_stem().unwrap().to_str().unwrap() {
                "mod" | "lib" => module.to_owned(),
                stem => child(module, stem),
            };
            if path.is_dir() {
                add(&path, &name, sources);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                sources.insert(name, std::fs::read_to_string(path).unwrap());
            }
        }
    }
    let mut sources = Sources::new();
    add(&Path::new(checkout()).join("src"), "", &mut sources);
    sources
}

fn child(module: &str, name: &str) -> String {
    format!("{module}::{name}")
        .trim_start_matches(':')
        .to_owned()
}

fn folder(module: &str) -> &str {
    module.split("::").next().unwrap()
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The length of the comment, string or character that `text` starts with.
fn literal_length(text: &str) -> Option<usize> {
    let through = |start: usize, end: &str| Some(start + text[start..].find(end)? + end.len());
    let raw = text.strip_prefix("br").or(text.strip_prefix('r'));
    if let Some((hashes, _)) = raw.and_then(|raw| raw.split_once('"'))
        && hashes.chars().all(|letter| letter == '#')
    {
        return through(text.find('"')? + 1, &format!("\"{hashes}"));
    }
    let mut letters = text.chars();
    match (letters.next()?, letters.next()?, letters.next()) {
        ('/', '/', _) => through(2, "\n"),
        ('\'', '\\', _) => through(3, "'"),
        ('\'', letter, Some('\'')) => Some(letter.len_utf8() + 2),
        ('"', ..) => {
            let mut end = 1;
            while text.as_bytes()[end] != b'"' {
                end += if text.as_bytes()[end] == b'\\' { 2 } else { 1 };
            }
            Some(end + 1)
        }
        _ => None,
    }
}

/// Names, `::` and single marks.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        if let Some(length) = literal_length(text) {
            text = &text[length..];
            continue;
        }
        let length = match first {
            _ if is_in_name(first) => text
                .find(|letter| !is_in_name(letter))
                .unwrap_or(text.len()),
            _ if text.starts_with("::") => 2,
            _ => first.len_utf8(),
        };
        tokens.extend((!first.is_whitespace()).then_some(&text[..length]));
        text = &text[length..];
    }
    tokens
}

/// Takes one path from the front of `tokens`, or all those of a tree such as `a::{b, c::d}`.
fn take_paths<'a>(tokens: &mut &[&'a str], mut path: Vec<&'a str>, all: &mut Vec<Vec<&'a str>>) {
    while let Some(&token) = tokens.split_off_first() {
        if token == "{" {
            while tokens[0] != "}" {
                match tokens[0] {
                    "," => *tokens = &tokens[1..],
                    "as" => *tokens = &tokens[2..],
                    _ => take_paths(tokens, path.clone(), all),
                }
            }
            *tokens = &tokens[1..];
            return;
        }
        path.push(token);
        if tokens.first() != Some(&"::") {
            break;
        }
        *tokens = &tokens[1..];
    }
    all.push(path);
}

/// The other files whose items a file names, in a `use` or in place.
fn imports(module: &str, sources: &Sources) -> BTreeSet<String> {
    let code = sources[module].split("\nmod tests {").next().unwrap();
    let (tokens, mut paths) = (tokens(code), Vec::new());
    let mut rest = &tokens[..];
    while !rest.is_empty() {
        match rest {
            [_, "::", ..] => take_paths(&mut rest, Vec::new(), &mut paths),
            _ => rest = &rest[1..],
        }
    }
    // The modules that earlier paths brought into scope, by their last name.
    let mut in_scope = BTreeMap::new();
    let mut found = BTreeSet::new();
    for path in paths {
        let mut target = module.to_owned();
        for (index, &step) in path.iter().enumerate() {
            target = match step {
                "crate" => String::new(),
                "self" => target,
                "super" => target.rsplit_once("::").unwrap_or_default().0.to_owned(),
                _ if sources.contains_key(&child(&target, step)) => child(&target, step),
                _ if index == 0 && in_scope.contains_key(step) => String::clone(&in_scope[step]),
                _ => break,
            };
        }
        let name = target.rsplit("::").next().unwrap();
        if [name, "self"].contains(path.last().unwrap()) {
            in_scope.insert(name.to_owned(), target.clone());
        }
        found.insert(target);
    }
    found.remove(module);
    found
}

fn graph(sources: &Sources) -> BTreeMap<&str, BTreeSet<String>> {
    let is_product = |module: &&String| {
        !["", "main", "server_main", "fuzz"].contains(&module.as_str())
            && !module.split("::").any(|name| name == "tests")
    };
    let modules = sources.keys().filter(is_product);
    modules
        .map(|module| (module.as_str(), imports(module, sources)))
        .collect()
}

fn upward_imports(sources: &Sources) -> Vec<String> {
    let (_, list) = sources[""].split_once("this list:").unwrap();
    let order: Vec<_> = list
        .split('.')
        .next()
        .unwrap()
        .split('`')
        .skip(1)
        .step_by(2)
        .collect();
    let rank = |module: &str| {
        let rank = order.iter().position(|&name| name == folder(module));
        rank.unwrap_or_else(|| panic!("{module:?} is not in the list in src/lib.rs"))
    };
    let mut upward = Vec::new();
    for (module, targets) in graph(sources) {
        let own = rank(module);
        let above = targets.iter().filter(|target| rank(target) < own);
        upward.extend(above.map(|target| format!("{module} -> {target}")));
    }
    upward
}

/// Each import that leads back to its file.
fn circles(sources: &Sources) -> Vec<String> {
    let graph = graph(sources);
    let leads = |from: &str, to: &str| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            if seen.insert(module) {
                next.extend(graph.get(module).into_iter().flatten().map(String::as_str));
            }
        }
        seen.contains(to)
    };
    let mut circles = Vec::new();
    for (module, targets) in &graph {
        let returning = targets.iter().filter(|target| leads(target, module));
        circles.extend(returning.map(|target| format!("{module} -> {target}")));
    }
    circles
}

fn users_of_the_http_client(sources: &Sources) -> Vec<&str> {
    // The listener uses hyper's server side.
    let names_it = |module: &str, text: &str| {
        let is_client = |&token: &&str| {
            token == "reqwest" || (token == "hyper" && module != "server::http::listener")
        };
        tokens(text).iter().any(is_client)
    };
    let users = sources
        .iter()
        .filter(|(module, text)| names_it(module, text));
    users
        .map(|(module, _)| module.as_str())
        .filter(|module| folder(module) != "fetch")
        .collect()
}

#[test]
fn imports_point_down_the_list() {
    let upward = upward_imports(&sources());
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn no_import_leads_back_to_its_file() {
    let circles = circles(&sources());
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn only_fetch_names_the_http_client() {
    assert_eq!(users_of_the_http_client(&sources()), [""; 0]);
}

#[test]
fn each_kind_of_breach_is_found() {
    let sources = [
        ("", "//! In this list: `top`, `low`, `fetch`."),
        (
            "top",
            "mod a; use crate::{fetch as f, low::{self}}; fn x() { a::y(low::b::Z) }",
        ),
        (
            "top::a",
            "use super::x; const A: char = '\"'; type B = hyper::Error;",
        ),
        (
            "low",
            "// crate::top\nconst A: &str = r#\"\" crate::top reqwest\"#;",
        ),
        (
            "low::b",
            "use super::super::low::c::C;\nmod tests { use crate::top; }",
        ),
        (
            "low::c",
            "fn f<'a>(_: &'a str) { crate::low::b::g::<u8>() }",
        ),
        ("fetch", "use reqwest::Url; use crate::low::A;"),
    ];
    let sources = Sources::from(sources.map(|(module, text)| (module.into(), text.into())));
    assert_eq!(
        Vec::from_iter(imports("top", &sources)),
        ["fetch", "low", "low::b", "top::a"]
    );
    assert_eq!(upward_imports(&sources), ["fetch -> low"]);
    assert_eq!(
        circles(&sources),
        [
            "low::b -> low::c",
            "low::c -> low::b",
            "top -> top::a",
            "top::a -> top"
        ]
    );
    assert_eq!(users_of_the_http_client(&sources), ["top::a"]);
}
