//! A change to a part of a document.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Set(Value),
    /// Only for an entry of a map.
    Remove,
    Entries(Vec<(String, Change)>),
    /// By rising index.
    Items(Vec<(usize, Change)>),
}

impl Change {
    /// The least that leads from `before` to `after`. `removal` is what becomes of an entry that goes.
    pub fn between(before: &Value, after: &Value, removal: &Self) -> Option<Self> {
        Some(match (before, after) {
            _ if before == after => return None,
            (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
                let changes =
                    old.iter().zip(new).map(|(old, new)| Self::between(old, new, removal));
                Self::Items(
                    changes.enumerate().filter_map(|(index, it)| Some((index, it?))).collect(),
                )
            }
            (Value::Object(old), Value::Object(new)) => {
                let removed = old.keys().filter(|key| !new.contains_key(*key));
                let changed = new.iter().filter_map(|(key, value)| {
                    Some((
                        key,
                        Self::between(old.get(key).unwrap_or(&Value::Null), value, removal)?,
                    ))
                });
                let all = removed.map(|key| (key, removal.clone())).chain(changed);
                Self::Entries(all.map(|(key, change)| (key.clone(), change)).collect())
            }
            _ => Self::Set(after.clone()),
        })
    }

    /// The same change, as seen from the map that has `key`.
    pub fn under(self, key: &str) -> Self {
        Self::Entries(vec![(key.to_owned(), self)])
    }

    /// What it makes of nothing.
    pub(super) fn to_value(&self) -> Value {
        match self {
            Self::Set(value) => value.clone(),
            Self::Entries(entries) => {
                let kept = entries.iter().filter(|(_, change)| *change != Self::Remove);
                kept.map(|(key, change)| (key, change.to_value())).collect()
            }
            Self::Remove | Self::Items(_) => Value::Null,
        }
    }

    pub(super) fn of_entry(&self, name: &str) -> Option<&Self> {
        let Self::Entries(entries) = self else { return None };
        entries.iter().find(|(key, _)| key == name).map(|(_, change)| change)
    }

    pub(super) fn of_item(&self, wanted: usize) -> Option<&Self> {
        let Self::Items(items) = self else { return None };
        Some(&items[items.binary_search_by_key(&wanted, |(index, _)| *index).ok()?].1)
    }
}
