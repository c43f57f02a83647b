//! Builds a [`Node`] from one YAML document, with its aliases and merges written out.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle, StrInput};
use indexmap::IndexMap;

use super::{
    Problem,
    node::{Content, Node, Scalar},
};

const DEEPEST: usize = 100;

/// A few aliases of aliases can stand for more than any machine has room for.
const MOST_COPIED_BYTES: usize = 64 << 20;

/// What anchors and aliases have copied in the whole input.
#[derive(Default)]
pub struct Budget {
    copied_bytes: usize,
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    first_line: usize,
    anchors: HashMap<usize, Node>,
    budget: &'a mut Budget,
}

/// `None` for one that has only comments, or is null.
pub fn document(
    source: &str,
    first_line: usize,
    budget: &mut Budget,
) -> Result<Option<Node>, Problem> {
    let mut reader = Reader {
        parser: Parser::new_from_str(source),
        first_line,
        anchors: HashMap::new(),
        budget,
    };
    let mut root = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::DocumentStart(..), line) if root.is_some() => {
                return Err(Problem::at(
                    line,
                    "a document must start with --- on a line of its own",
                ));
            }
            (Event::DocumentStart(..), _) => {
                root = reader.node(0)?.filter(|node| node.is_map() || !node.to_value().is_null());
            }
            _ => {}
        }
    }
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), Problem> {
        let line = |within: usize| self.first_line + within.saturating_sub(1);
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, line(span.start.line()))),
            Some(Err(error)) => Err(Problem::at(line(error.marker().line()), error.info())),
            None => Ok((Event::StreamEnd, self.first_line)),
        }
    }

    /// `None` at the end of a list or a map.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Problem> {
        let (event, line) = self.next()?;
        check_depth(depth, line)?;
        let anchor = event.anchor_id();
        let content = match event {
            Event::Alias(id) => {
                let node = self
                    .anchors
                    .get(&id)
                    .ok_or_else(|| Problem::at(line, "an alias is inside its own anchor"))?;
                self.budget.charge(node, depth, line)?;
                node.content.clone()
            }
            Event::Scalar(text, style, _, tag) => {
                let tag = tag.map(|tag| tag.original());
                Content::Scalar(Scalar {
                    text: text.into_owned(),
                    is_plain: style == ScalarStyle::Plain,
                    tag,
                })
            }
            Event::SequenceStart(..) => Content::List(
                std::iter::from_fn(|| self.node(depth + 1).transpose())
                    .collect::<Result<_, _>>()?,
            ),
            Event::MappingStart(..) => Content::Map(self.entries(depth + 1)?),
            Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
            _ => return self.node(depth),
        };
        let node = Node { line, content };
        if let Some(id) = anchor {
            self.budget.charge(&node, depth, line)?;
            self.anchors.insert(id, node.clone());
        }
        Ok(Some(node))
    }

    /// Of two equal keys the later wins, and Kubernetes treats merged keys no differently.
    fn entries(&mut self, depth: usize) -> Result<IndexMap<String, (Scalar, Node)>, Problem> {
        let mut entries = IndexMap::new();
        while let Some(Node { line, content }) = self.node(depth)? {
            let (Content::Scalar(key), Some(value)) = (content, self.node(depth)?) else {
                return Err(Problem::at(
                    line,
                    "a key is a list or a map: if this is a template, render it first",
                ));
            };
            if !(key.is_plain && key.text == "<<") {
                entries.insert(key.text.clone(), (key, value));
                continue;
            }
            let sources =
                if let Content::List(items) = value.content { items } else { vec![value] };
            for source in sources.into_iter().rev() {
                let Content::Map(merged) = source.content else {
                    return Err(Problem::at(line, "<< takes a map, or a list of maps"));
                };
                entries.extend(merged);
            }
        }
        Ok(entries)
    }
}

impl Budget {
    fn charge(&mut self, copied: &Node, depth: usize, line: usize) -> Result<(), Problem> {
        check_depth(depth, line)?;
        self.copied_bytes += size_of::<Node>();
        match &copied.content {
            Content::Scalar(scalar) => self.copied_bytes += scalar.text.len(),
            Content::List(items) => {
                items.iter().try_for_each(|item| self.charge(item, depth + 1, line))?
            }
            Content::Map(entries) => entries.iter().try_for_each(|(key, (_, node))| {
                self.copied_bytes += key.len();
                self.charge(node, depth + 1, line)
            })?,
        }
        if self.copied_bytes > MOST_COPIED_BYTES {
            return Err(Problem::at(line, "the aliases stand for more than 64 MiB"));
        }
        Ok(())
    }
}

fn check_depth(depth: usize, line: usize) -> Result<(), Problem> {
    if depth > DEEPEST {
        return Err(Problem::at(line, format_args!("it is nested more than {DEEPEST} deep")));
    }
    Ok(())
}
