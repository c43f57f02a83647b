//! Makes a [`Change`] in a document's text, and keeps every byte that it can.

use std::{collections::HashSet, ops::Range};

use super::{
    Change,
    node::{Entry, Kind, Layout, Node},
    write::Writer,
};

struct Editor<'a> {
    source: &'a str,
    writer: Writer,
    /// Each puts its text in place of a range. Those at one place go in the order in which they came.
    splices: Vec<(Range<usize>, String)>,
    /// The nodes that no longer have their value, by index.
    changed: HashSet<u32>,
    /// Those of them that are no longer written.
    dropped: HashSet<u32>,
}

pub fn edit(source: &str, root: Node<'_>, change: &Change) -> String {
    let line_end = if source.contains("\r\n") { "\r\n" } else { "\n" };
    let writer = Writer { is_json: root.kind() == Kind::Map(Layout::Braces), line_end };
    let (splices, changed, dropped) = Default::default();
    let mut editor = Editor { source, writer, splices, changed, dropped };
    editor.apply(root, change);
    // An alias must not share its anchor's change.
    for alias in root.descendants().filter(|node| matches!(node.kind(), Kind::Alias(_))) {
        if editor.changed.contains(&alias.resolved().index)
            && !editor.dropped.contains(&alias.index)
        {
            editor.splices.push((alias.span(), writer.node(alias, None)));
        }
    }
    editor.splices.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut text, mut copied) = (String::with_capacity(source.len()), 0);
    for (range, new) in editor.splices {
        text.extend([&source[copied..range.start], &new]);
        copied = range.end;
    }
    text + &source[copied..]
}

impl Editor<'_> {
    fn apply(&mut self, node: Node<'_>, change: &Change) {
        self.changed.insert(node.index);
        match (change, node.kind()) {
            (Change::Items(_), Kind::List) => {
                for (index, item) in node.items().enumerate() {
                    change.of_item(index).inspect(|change| self.apply(item, change));
                }
            }
            (Change::Entries(changes), Kind::Map(layout))
                if self.can_edit(node, layout, change) =>
            {
                self.edit_map(node, layout, changes)
            }
            _ => self.replace(node, node.span(), self.writer.node(node, Some(change))),
        }
    }

    /// Whether each entry that changes can be changed where it stands. Otherwise the map is written anew.
    fn can_edit(&self, map: Node<'_>, layout: Layout, change: &Change) -> bool {
        let is_removed = |entry: &Entry<'_>| change.of_entry(entry.name()) == Some(&Change::Remove);
        let has_own_line = |entry: Entry<'_>| self.indentation(entry.key.span().start).is_some();
        let is_removable = |entry| layout == Layout::Braces || has_own_line(entry);
        let removed = map.entries().into_iter().filter(is_removed).count();
        let mut changed = map.own_entries().filter(|entry| change.of_entry(entry.name()).is_some());
        layout != Layout::Bare
            && changed.all(|entry| self.after_colon(entry).is_some())
            && removed == map.own_entries().filter(|it| is_removed(it) && is_removable(*it)).count()
            && (removed == 0 || removed < map.own_entries().count())
    }

    fn edit_map(&mut self, map: Node<'_>, layout: Layout, changes: &[(String, Change)]) {
        let own = Vec::from_iter(map.own_entries());
        let change_of =
            |entry: &Entry<'_>| changes.iter().find(|(key, _)| key == entry.name()).map(|it| &it.1);
        let first_kept =
            own.iter().position(|entry| change_of(entry) != Some(&Change::Remove)).unwrap_or(0);
        for (index, &entry) in own.iter().enumerate() {
            let (start, end) = (entry.key.span().start, entry.value.span().end);
            match (change_of(&entry), layout) {
                (None, _) => {}
                (Some(Change::Remove), Layout::Block { .. }) => {
                    self.remove(entry, self.line_start(start)..self.next_line(end))
                }
                (Some(Change::Remove), _) if index < first_kept => {
                    self.remove(entry, start..own[index + 1].key.span().start)
                }
                (Some(Change::Remove), _) => {
                    self.remove(entry, own[index - 1].value.span().end..end)
                }
                (Some(_), _)
                    if map.get(entry.name()).is_none_or(|it| it.index != entry.value.index) => {}
                (Some(change), _) => self.edit_value(entry, layout, change),
            }
        }
        // An entry that comes from a merge is overridden.
        for (key, change) in changes.iter().filter(|(_, change)| *change != Change::Remove) {
            let merged = map.get(key);
            if own.iter().all(|entry| Some(entry.value.index) != merged.map(|it| it.index)) {
                self.append(map, layout, (key, merged), change);
            }
        }
    }

    fn edit_value(&mut self, entry: Entry<'_>, layout: Layout, change: &Change) {
        let (value, span) = (entry.value, entry.value.span());
        let is_whole = matches!(change, Change::Set(_)) || value.is_null();
        let Some(after_colon) = self.after_colon(entry).filter(|_| is_whole) else {
            return self.apply(value, change);
        };
        let (new, writer) = (change.to_value(), self.writer);
        let Layout::Block { indent } = layout else {
            return self.replace(value, after_colon..span.end, format!(" {}", writer.value(&new)));
        };
        let (indent, range) = (indent as usize, after_colon..span.end);
        let comment = |text| format!("{:indent$}{text}{}", "", writer.line_end);
        let comments =
            String::from_iter(self.comments(value, range.clone()).into_iter().map(comment));
        let above = self.line_start(entry.key.span().start);
        self.splices.push((above..above, comments));
        match writer.block(&new, indent + 2) {
            Some(block) => {
                self.replace(value, range, String::new());
                self.insert_lines(span.end, block);
            }
            None => self.replace(value, range, format!(" {}", writer.value(&new))),
        }
    }

    fn append(
        &mut self,
        map: Node<'_>,
        layout: Layout,
        (key, merged): (&str, Option<Node<'_>>),
        change: &Change,
    ) {
        let (writer, merged) = (self.writer, merged.filter(|node| !node.is_null()));
        let value = merged
            .map_or_else(|| writer.value(&change.to_value()), |it| writer.node(it, Some(change)));
        let text = format!("{}: {value}", writer.string(key));
        if let Layout::Block { indent } = layout {
            let indent = indent as usize;
            let lines = match merged {
                Some(_) => format!("{:indent$}{text}{}", "", writer.line_end),
                None => writer.entry(key, &change.to_value(), indent),
            };
            return self.insert_lines(map.span().end, lines);
        }
        let (at, gap) = match map.own_entries().last() {
            Some(Entry { key, value }) => {
                let own_line = self
                    .indentation(key.span().start)
                    .map(|it| format!(",{}{it}", writer.line_end));
                (value.span().end, own_line.unwrap_or_else(|| ", ".to_owned()))
            }
            None => {
                let at = map.span().end - 1;
                let is_first = self.splices.last().is_none_or(|(range, _)| range.start != at);
                (at, if is_first { "" } else { ", " }.to_owned())
            }
        };
        self.splices.push((at..at, gap + &text));
    }

    fn remove(&mut self, entry: Entry<'_>, range: Range<usize>) {
        self.forget(entry.key);
        self.forget(entry.value);
        self.splices.push((range, String::new()));
    }

    fn replace(&mut self, node: Node<'_>, range: Range<usize>, mut text: String) {
        // A literal includes the end of its last line.
        if !range.is_empty() && self.source[..range.end].ends_with('\n') {
            text += self.writer.line_end;
        }
        self.forget(node);
        self.splices.push((range, text));
    }

    fn forget(&mut self, node: Node<'_>) {
        self.changed.extend(node.descendants().map(|it| it.index));
        self.dropped.extend(node.descendants().map(|it| it.index));
    }

    /// After the line in which `end` lies.
    fn insert_lines(&mut self, end: usize, lines: String) {
        let at = self.next_line(end);
        let has_ended = self.source[..at].ends_with('\n')
            || self.splices.iter().any(|(range, text)| range.end == at && text.ends_with('\n'));
        let start = if has_ended { "" } else { self.writer.line_end };
        self.splices.push((at..at, start.to_owned() + &lines));
    }

    /// Those in a range that holds nothing but `node`.
    fn comments(&self, node: Node<'_>, range: Range<usize>) -> Vec<&str> {
        let scalars = node.descendants().filter(|it| it.scalar().is_some()).map(Node::span);
        let mut start = range.start;
        let gaps = scalars.chain(std::iter::once(range.end..range.end)).filter_map(|scalar| {
            self.source.get(std::mem::replace(&mut start, scalar.end)..scalar.start)
        });
        gaps.flat_map(str::lines).filter_map(|line| Some(&line[line.find('#')?..])).collect()
    }

    fn after_colon(&self, Entry { key, value }: Entry<'_>) -> Option<usize> {
        let gap = self.source.get(key.span().end..value.span().start)?;
        gap.trim_start()
            .starts_with(':')
            .then(|| key.span().end + gap.len() - gap.trim_start().len() + 1)
    }

    /// `None` if something else stands before `at` in its line.
    fn indentation(&self, at: usize) -> Option<&str> {
        let before = self.source[..at].trim_end_matches([' ', '\t']);
        before.ends_with('\n').then(|| &self.source[before.len()..at])
    }

    fn line_start(&self, at: usize) -> usize {
        self.source[..at].rfind('\n').map_or(0, |newline| newline + 1)
    }

    fn next_line(&self, end: usize) -> usize {
        if self.source[..end].ends_with('\n') {
            return end;
        }
        self.source[end..].find('\n').map_or(self.source.len(), |newline| end + newline + 1)
    }
}
