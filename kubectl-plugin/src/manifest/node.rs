//! A document as a tree that knows where each of its nodes stands in the text.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::{Problem, scalar::resolve};

const DEEPEST: usize = 100;

/// Typed objects take a thousand times the room of their text. No real template has a tenth as many.
const MOST_TYPED_NODES: usize = 100_000;

/// Its nodes are in one array, each before its children. So it takes a few times the room of its text.
pub struct Document<'a> {
    pub source: &'a str,
    slots: Vec<Slot>,
    /// The values of its scalars, one after another.
    texts: String,
}

struct Slot {
    span: Range<u32>,
    /// The index of the first node that is not inside it.
    after: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Scalar {
        from: u32,
        to: u32,
        style: Style,
    },
    /// With the index of its anchor.
    Alias(u32),
    List,
    /// Its keys and values take turns.
    Map(Layout),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Its spelling decides its type.
    Plain,
    String,
    /// It has the tag `!!binary`.
    Binary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Block {
        indent: u32,
    },
    Braces,
    /// One entry in a list between brackets, as in `[a: b]`.
    Bare,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document<'a>,
    pub index: u32,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub key: Node<'a>,
    pub value: Node<'a>,
}

impl<'a> Document<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, slots: Vec::new(), texts: String::new() }
    }

    /// Adds a node, whose children are those that are added before [`Self::close`]. Gives its index.
    pub fn open(&mut self, kind: Kind, span: Range<usize>, depth: usize) -> Result<u32, Problem> {
        if depth > DEEPEST {
            return Err(Problem::at(
                span.start,
                format_args!("it is nested more than {DEEPEST} deep"),
            ));
        }
        let [start, end] = [span.start, span.end].map(|at| at.min(self.source.len()) as u32);
        let index = self.slots.len() as u32;
        self.slots.push(Slot { span: start..end, after: index + 1, kind });
        Ok(index)
    }

    /// With no `end`, it ends where its last child does.
    pub fn close(&mut self, index: u32, end: Option<usize>) {
        self.slots[index as usize].after = self.slots.len() as u32;
        let end = end.or_else(|| Some(self.node(index).children().last()?.span().end));
        end.inspect(|&end| self.slots[index as usize].span.end = end as u32);
    }

    pub fn scalar(&mut self, text: &str, style: Style) -> Kind {
        let from = self.texts.len() as u32;
        self.texts += text;
        Kind::Scalar { from, to: self.texts.len() as u32, style }
    }

    pub fn node(&self, index: u32) -> Node<'_> {
        Node { document: self, index }
    }

    /// `None` for one that has only comments, or is null.
    pub fn root(&self) -> Option<Node<'_>> {
        (!self.slots.is_empty()).then(|| self.node(0)).filter(|root| !root.is_null())
    }
}

impl<'a> Node<'a> {
    fn slot(self) -> &'a Slot {
        &self.document.slots[self.index as usize]
    }

    pub fn kind(self) -> Kind {
        self.slot().kind
    }

    /// It includes its anchor and its tag.
    pub fn span(self) -> Range<usize> {
        self.slot().span.start as usize..self.slot().span.end as usize
    }

    /// For an alias, its anchor.
    pub fn resolved(self) -> Self {
        if let Kind::Alias(index) = self.kind() { Self { index, ..self } } else { self }
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        let within = move |index| (index < self.slot().after).then_some(Self { index, ..self });
        std::iter::successors(within(self.index + 1), move |child| within(child.slot().after))
    }

    /// It, and all that is written inside it.
    pub fn descendants(self) -> impl Iterator<Item = Self> {
        (self.index..self.slot().after).map(move |index| Self { index, ..self })
    }

    pub fn is_map(self) -> bool {
        matches!(self.resolved().kind(), Kind::Map(_))
    }

    pub fn is_null(self) -> bool {
        self.scalar().is_some_and(|(text, style)| {
            style == Style::Plain && resolve(text) == Some(Value::Null)
        })
    }

    pub fn scalar(self) -> Option<(&'a str, Style)> {
        let Kind::Scalar { from, to, style } = self.resolved().kind() else { return None };
        Some((&self.document.texts[from as usize..to as usize], style))
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.resolved().children().filter(move |_| self.resolved().kind() == Kind::List)
    }

    /// As they are written.
    pub fn own_entries(self) -> impl Iterator<Item = Entry<'a>> {
        let mut children = self.resolved().children().filter(move |_| self.is_map());
        std::iter::from_fn(move || Some(Entry { key: children.next()?, value: children.next()? }))
    }

    /// With its merges written out. Of two equal keys the later counts, and Kubernetes treats merged
    /// keys no differently.
    pub fn entries(self) -> Vec<Entry<'a>> {
        let written_out = |entry: Entry<'a>| {
            if !entry.is_merge() {
                return vec![entry];
            }
            let sources = Vec::from_iter(entry.value.items().chain([entry.value]));
            sources.into_iter().rev().flat_map(Self::entries).collect()
        };
        self.own_entries().flat_map(written_out).collect()
    }

    pub fn get(self, key: &str) -> Option<Self> {
        Some(self.entries().into_iter().rfind(|entry| entry.name() == key)?.value)
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        Some(self.get(key)?.scalar()?.0)
    }

    /// As the API server reads it, for which null is nothing.
    pub fn read<T: DeserializeOwned>(self) -> Result<T, Problem> {
        let mut room = MOST_TYPED_NODES;
        let value = self.to_value(&mut room).ok_or_else(|| {
            Problem::at(
                self.span().start,
                format_args!("this has more than {MOST_TYPED_NODES} values"),
            )
        })?;
        serde_path_to_error::deserialize(value).map_err(|error| {
            let inside = |node: Self, step: &Segment| match step {
                Segment::Seq { index } => node.items().filter(|item| !item.is_null()).nth(*index),
                Segment::Map { key } => node.get(key),
                _ => None,
            };
            let culprit =
                error.path().iter().fold(self, |node, step| inside(node, step).unwrap_or(node));
            Problem::at(culprit.span().start, error)
        })
    }

    fn to_value(self, room: &mut usize) -> Option<Value> {
        *room = room.checked_sub(1)?;
        if let Some((text, style)) = self.scalar() {
            return resolve(text).filter(|_| style == Style::Plain).or_else(|| Some(text.into()));
        }
        if !self.is_map() {
            return self
                .items()
                .filter(|item| !item.is_null())
                .map(|item| item.to_value(room))
                .collect();
        }
        let mut map = serde_json::Map::new();
        for entry in self.entries() {
            map.insert(entry.name().to_owned(), entry.value.to_value(room)?);
        }
        map.retain(|_, value| !value.is_null());
        Some(map.into())
    }
}

impl<'a> Entry<'a> {
    pub fn name(self) -> &'a str {
        self.key.scalar().map_or("", |(text, _)| text)
    }

    pub fn is_merge(self) -> bool {
        self.key.scalar() == Some(("<<", Style::Plain))
    }
}
