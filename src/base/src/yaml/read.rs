//! Builds the tree from the parser's events. The library's serde layer is not used, because it
//! treats the end of a block scalar differently from Go and imposes its own size limits.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_saphyr::granit_parser::{self, ErrorKind, Event, Parser, ScalarStyle, StrInput};

use super::node::{Content, Node};
use super::scalar;
use crate::text;

const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 1_000_000;
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Parses a file with a single document. Empty documents, such as the one after a final `---`, are
/// ignored.
pub fn parse(source: &str) -> Result<Node> {
    Ok(documents_with_hint(source, false)?.pop().unwrap_or(Node {
        line: 1,
        content: Content::Null,
    }))
}

/// Parses every non-empty document. The size limits apply to all the documents together.
pub fn parse_all(source: &str) -> Result<Vec<Node>> {
    documents_with_hint(source, true)
}

fn documents_with_hint(source: &str, allows_many: bool) -> Result<Vec<Node>> {
    // Text copied from a web page often has no-break spaces, which look like ordinary spaces.
    documents(source, allows_many).map_err(|error| {
        match source
            .lines()
            .position(|line| line.starts_with('\u{a0}') || line.contains(":\u{a0}"))
        {
            Some(index) => anyhow!(
                "{error:#}; line {} has a no-break space, which YAML does not treat as a space",
                index + 1
            ),
            None if source.contains("*:") => {
                anyhow!("{error:#}; if a key is a star, put it in quotes, as in \"*\"")
            }
            None => error,
        }
    })
}

fn documents(source: &str, allows_many: bool) -> Result<Vec<Node>> {
    let options = granit_parser::options! {
        emit_comments: false,
        block_scalar_eof_without_line_feed: true,
        flow_nesting_limit: MAX_DEPTH,
        block_nesting_limit: MAX_DEPTH,
    };
    let mut reader = Reader {
        events: Parser::new_from_str_with_options(source, options),
        anchors: HashMap::new(),
        tree: Size::default(),
        anchored: Size::default(),
        deepest: 0,
        // The budget grows with the file's size, so that a few lines of aliases cannot fill a small
        // machine's memory.
        alias_node_budget: 250_000 + 10 * source.len(),
    };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(documents),
            (event, line) if event.is_node() => {
                let node = reader.node(event, line, 0)?;
                ensure!(
                    node.is_null() || allows_many || documents.is_empty(),
                    "line {line}: a second YAML document starts here; remove the --- before it, or move it"
                );
                documents.extend((!node.is_null()).then_some(node));
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, more: Self, line: u64) -> Result<()> {
        (self.nodes, self.bytes) = (self.nodes + more.nodes, self.bytes + more.bytes);
        ensure!(
            self.nodes <= MAX_NODES,
            "line {line}: it is too large: over the limit of a million YAML nodes"
        );
        ensure!(
            self.bytes <= MAX_TEXT_BYTES,
            "line {line}: it is too large: over the limit of 64 MiB of text, with its aliases written out"
        );
        Ok(())
    }
}

struct Anchor {
    content: Content,
    size: Size,
    height: usize,
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchor>,
    tree: Size,
    /// The total size of the anchored nodes, which are copied for later aliases.
    anchored: Size,
    /// The greatest depth within the node that is being read.
    deepest: usize,
    alias_node_budget: usize,
}

fn too_deep(line: u64) -> anyhow::Error {
    anyhow!("line {line}: it is nested deeper than the limit of {MAX_DEPTH} levels")
}

impl<'a> Reader<'a> {
    /// Returns the next event and its line. Errors never quote the source, which could hold a
    /// secret.
    fn next(&mut self) -> Result<(Event<'a>, u64)> {
        match self
            .events
            .next_event()
            .context("it is not valid YAML: it ends early")?
        {
            Ok((event, span)) => Ok((event, span.start.line() as u64)),
            Err(error) => {
                let (line, column) = (error.marker().line() as u64, error.marker().col() + 1);
                Err(match error.kind() {
                    ErrorKind::RecursionLimitExceeded => too_deep(line),
                    _ => anyhow!(
                        "it is not valid YAML: {} at line {line}, column {column}",
                        error.info()
                    ),
                })
            }
        }
    }

    /// Reads the node that starts with `event`. `depth` is the number of lists and maps around it.
    fn node(&mut self, event: Event<'a>, line: u64, depth: usize) -> Result<Node> {
        let anchor = event.anchor_id();
        let (before, deepest_before) = (self.tree, std::mem::replace(&mut self.deepest, depth));
        let content = match event {
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, line)?,
            Event::Scalar {
                value, style, tag, ..
            } => {
                self.tree.add(
                    Size {
                        nodes: 1,
                        bytes: value.len(),
                    },
                    line,
                )?;
                let tag = tag
                    .as_ref()
                    .map(|tag| tag.core_suffix().unwrap_or(tag.suffix()));
                scalar::read(
                    value.into_owned(),
                    matches!(style, ScalarStyle::Plain { .. }),
                    tag,
                )
                .with_context(|| format!("line {line}"))?
            }
            collection => {
                ensure!(depth < MAX_DEPTH, too_deep(line));
                self.deepest += 1;
                self.tree.add(Size { nodes: 1, bytes: 0 }, line)?;
                match collection {
                    Event::SequenceStart { .. } => self.list(depth + 1)?,
                    _ => self.map(depth + 1)?,
                }
            }
        };
        if let Some(id) = anchor {
            let size = Size {
                nodes: self.tree.nodes - before.nodes,
                bytes: self.tree.bytes - before.bytes,
            };
            self.anchored
                .add(size, line)
                .context("counting what its anchors hold")?;
            self.anchors.insert(
                id,
                Anchor {
                    content: content.clone(),
                    size,
                    height: self.deepest - depth,
                },
            );
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(Node { line, content })
    }

    fn alias(&mut self, id: usize, line: u64) -> Result<Content> {
        let anchor = self
            .anchors
            .get(&id)
            .with_context(|| format!("line {line}: an alias is inside its own anchor"))?;
        self.deepest += anchor.height;
        ensure!(self.deepest <= MAX_DEPTH, too_deep(line));
        self.alias_node_budget = (self.alias_node_budget.checked_sub(anchor.size.nodes))
            .with_context(|| {
                format!("line {line}: its aliases multiply beyond the limit; replace some aliases with their values")
            })?;
        self.tree.add(anchor.size, line)?;
        Ok(anchor.content.clone())
    }

    fn list(&mut self, depth: usize) -> Result<Content> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => break,
                (event, line) => items.push(self.node(event, line, depth)?),
            }
        }
        items.shrink_to_fit();
        Ok(Content::List(items))
    }

    /// Reads a map. Its own keys override those merged in by `<<`, and an earlier merged map
    /// overrides a later one.
    fn map(&mut self, depth: usize) -> Result<Content> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        loop {
            let (event, line) = self.next()?;
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = match event {
                Event::MappingEnd { .. } => break,
                event => self.key(event, line, depth)?,
            };
            let (event, value_line) = self.next()?;
            match self.node(event, value_line, depth)?.content {
                Content::List(maps) if is_merge => merged.extend(maps),
                content if is_merge => merged.push(Node { line, content }),
                content => {
                    let shown = || text::excerpt(&key);
                    ensure!(
                        seen.insert(key.clone()),
                        "line {line}: duplicate key {}; join the two",
                        shown()
                    );
                    entries.push((key, Node { line, content }));
                }
            }
        }
        for map in merged {
            match map.content {
                Content::Map(more) => {
                    entries.extend(more.into_iter().filter(|(key, _)| seen.insert(key.clone())))
                }
                Content::Null => {}
                _ => bail!("line {}: << takes a map, or a list of maps", map.line),
            }
        }
        entries.shrink_to_fit();
        Ok(Content::Map(entries))
    }

    fn key(&mut self, event: Event<'a>, line: u64, depth: usize) -> Result<String> {
        let original_text = event.scalar().map(|(text, _)| text.to_owned());
        match self.node(event, line, depth)?.content {
            Content::Scalar { text, .. } => Ok(text),
            Content::Null => Ok(original_text.unwrap_or_default()),
            _ => bail!(
                "line {line}: a key must be a single value; fill in a {{{{ placeholder }}}}, or quote it"
            ),
        }
    }
}
