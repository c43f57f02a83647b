//! Builds a [`Document`] from YAML. kubectl's parser and this one are both ports of libyaml.

use std::collections::HashMap;

use libyaml_safer::{Event, EventData, MappingStyle, Parser, ScalarStyle};

use super::{
    Problem,
    node::{Document, Kind, Layout, Style},
};

/// A few aliases of aliases can stand for more than any machine has room for.
const MOST_COPIED_BYTES: usize = 64 << 20;
const BYTES_PER_NODE: usize = 16;

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// What aliases have stood for in the whole input.
#[derive(Clone, Copy, Default)]
pub struct Budget {
    copied_bytes: usize,
}

/// A node as it would be with its aliases written out.
#[derive(Clone, Copy)]
struct Extent {
    index: u32,
    bytes: usize,
    depth: usize,
}

struct Reader<'a, 'p> {
    parser: Parser<&'p [u8]>,
    document: Document<'a>,
    anchors: HashMap<String, Extent>,
    budget: Budget,
    /// Some of the source has been replaced, to get it past the parser.
    is_masked: bool,
}

enum Stop {
    Problem(Problem),
    /// kubectl takes what stands at this offset, and the parser takes this text in its place.
    Mask(usize, &'static str),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

/// Each part but the first starts with `---`, which no scalar can have at the start of a line.
pub fn split(text: &str) -> Vec<&str> {
    let is_marker = |&at: &usize| {
        text[at + 4..].chars().next().is_none_or(|next| next.is_whitespace() || next == '#')
    };
    let markers = text.match_indices("\n---").map(|(at, _)| at).filter(is_marker);
    let mut start = 0;
    let ends = markers.map(|at| at + 1).chain([text.len()]);
    ends.map(|end| &text[std::mem::replace(&mut start, end)..end]).collect()
}

pub fn document<'a>(source: &'a str, budget: &mut Budget) -> Result<Document<'a>, Problem> {
    // Like kubectl, this ends the last line, and reads each document as if it were a file of its own.
    let mut text = if source.ends_with('\n') { source.to_owned() } else { format!("{source}\n") };
    if text.starts_with("---#") {
        text.replace_range(..3, "   ");
    }
    let body = if source.starts_with("---") { text.find('\n').map_or(0, |at| at + 1) } else { 0 };
    if text[body..].starts_with(BYTE_ORDER_MARK) {
        text.replace_range(body..body + BYTE_ORDER_MARK.len(), "\n\n\n");
    }
    let mut is_masked = false;
    loop {
        let (mut parser, document) = (Parser::new(), Document::new(source));
        parser.set_input(text.as_bytes());
        let mut reader =
            Reader { parser, document, anchors: HashMap::new(), budget: *budget, is_masked };
        match reader.read() {
            Ok(()) => {
                *budget = reader.budget;
                return Ok(reader.document);
            }
            Err(Stop::Problem(problem)) => return Err(problem),
            Err(Stop::Mask(at, mask)) => text.replace_range(at..at + mask.len(), mask),
        }
        is_masked = true;
    }
}

impl Reader<'_, '_> {
    fn read(&mut self) -> Result<(), Stop> {
        let mut has_root = false;
        loop {
            let event = self.next()?;
            match event.data {
                EventData::StreamEnd => return Ok(()),
                EventData::DocumentStart { .. } if has_root => {
                    let message = "a document must start with --- on a line of its own";
                    return Err(Problem::at(event.start_mark.index as usize, message).into());
                }
                EventData::DocumentStart { .. } => {
                    let root = self.next()?;
                    self.node(root, 0)?;
                    has_root = true;
                }
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<Event, Stop> {
        self.parser.parse().map_err(|error| {
            let at = error.problem_mark().map_or(0, |mark| mark.index as usize);
            let rest = self.document.source.get(at..).unwrap_or_default();
            match error.problem() {
                "found unknown escape character" if rest.starts_with("\\'") => {
                    Stop::Mask(at, "\\a")
                }
                "found unexpected ':'" if rest.starts_with(':') => Stop::Mask(at, "_"),
                problem => Problem::at(at, problem).into(),
            }
        })
    }

    fn node(&mut self, event: Event, depth: usize) -> Result<Extent, Stop> {
        let span = event.start_mark.index as usize..event.end_mark.index as usize;
        let written = self.document.source.get(span.clone()).unwrap_or_default();
        let (anchor, kind) = match event.data {
            EventData::Alias { anchor } => return Ok(self.alias(&anchor, span, depth)?),
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let text = match style {
                    _ if !self.is_masked => value,
                    ScalarStyle::DoubleQuoted if written.contains("\\'") => {
                        value.replace('\x07', "'")
                    }
                    ScalarStyle::Plain if written.len() == value.len() => written.to_owned(),
                    _ => value,
                };
                let style =
                    match tag.as_ref().map(|tag| tag.trim_start_matches("tag:yaml.org,2002:")) {
                        Some("null" | "bool" | "int" | "float") => Style::Plain,
                        Some("binary") => Style::Binary,
                        None if style == ScalarStyle::Plain => Style::Plain,
                        _ => Style::String,
                    };
                (anchor, self.document.scalar(&text, style))
            }
            EventData::SequenceStart { anchor, .. } => (anchor, Kind::List),
            EventData::MappingStart { anchor, style: MappingStyle::Flow, .. } => (
                anchor,
                Kind::Map(if written.ends_with('{') { Layout::Braces } else { Layout::Bare }),
            ),
            EventData::MappingStart { anchor, .. } => {
                (anchor, Kind::Map(Layout::Block { indent: event.end_mark.column as u32 }))
            }
            _ => return Err(Problem::at(span.start, "a value is missing").into()),
        };
        let index = self.document.open(kind, span, depth)?;
        let mut extent = Extent { index, bytes: BYTES_PER_NODE, depth: 0 };
        if let Kind::Scalar { from, to, .. } = kind {
            extent.bytes += (to - from) as usize;
        } else {
            let has_brackets = written.ends_with(['[', '{']);
            let end = self.children(&mut extent, depth + 1)?;
            self.document.close(index, has_brackets.then_some(end));
            self.check_keys(index)?;
        }
        self.anchors.extend(anchor.map(|name| (name, extent)));
        Ok(extent)
    }

    /// Gives where the last event ends.
    fn children(&mut self, parent: &mut Extent, depth: usize) -> Result<usize, Stop> {
        loop {
            let event = self.next()?;
            if matches!(event.data, EventData::SequenceEnd | EventData::MappingEnd) {
                return Ok(event.end_mark.index as usize);
            }
            let child = self.node(event, depth)?;
            (parent.bytes, parent.depth) =
                (parent.bytes + child.bytes, parent.depth.max(child.depth + 1));
        }
    }

    fn alias(
        &mut self,
        name: &str,
        span: std::ops::Range<usize>,
        depth: usize,
    ) -> Result<Extent, Problem> {
        let unknown =
            || Problem::at(span.start, format_args!("no anchor &{name} has ended before this"));
        let anchor = *self.anchors.get(name).ok_or_else(unknown)?;
        self.budget.copied_bytes += anchor.bytes;
        if self.budget.copied_bytes > MOST_COPIED_BYTES {
            return Err(Problem::at(span.start, "the aliases stand for more than 64 MiB"));
        }
        let index = self.document.open(Kind::Alias(anchor.index), span, depth + anchor.depth)?;
        Ok(Extent { index, ..anchor })
    }

    fn check_keys(&self, map: u32) -> Result<(), Problem> {
        for entry in self.document.node(map).own_entries() {
            let (at, value) = (entry.key.span().start, entry.value);
            if entry.key.scalar().is_none() {
                return Err(Problem::at(
                    at,
                    "a key is a list or a map: if this is a template, render it first",
                ));
            }
            if entry.is_merge()
                && (value.scalar().is_some() || !value.items().all(|item| item.is_map()))
            {
                return Err(Problem::at(at, "<< takes a map, or a list of maps"));
            }
        }
        Ok(())
    }
}
