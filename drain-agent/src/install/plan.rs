//! What the config directory should hold after an install or an uninstall. Pure.
//!
//! The rule: add our entry only to the chain that the runtime uses, never take a file from its
//! owner, and keep every copy of the entry the same. The entry is in that chain's list, or else in a
//! *drop-in*: a file of its own in the network's directory.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use drain_core::PLUGIN_NAME;
use serde_json::Value;

use super::{
    chain::{Chain, left_alone, type_of},
    configs::{Configs, LIST_EXTENSION, is_list, mentions_us},
    conflist::{self, Conflist},
    json::{Object, splice},
    loadable,
    multus::{self, Delegate},
};

/// The reference plugins that make an interface. No daemon of theirs looks after the file.
const REFERENCE_PLUGINS: [&str; 8] =
    ["bridge", "dummy", "host-device", "ipvlan", "macvlan", "ptp", "tap", "vlan"];

/// It sorts after the drop-ins of others, so that its DEL comes first.
const DROP_IN: &str = "99-cni-drain.conf";

const USUAL_BIN_DIRS: &str = "/opt/cni/bin, /usr/lib/cni (Debian's containerd), \
    /home/kubernetes/bin (GKE), /var/lib/rancher/k3s/data/cni (k3s) and \
    /var/snap/microk8s/current/opt/cni/bin (MicroK8s)";

pub struct Wanted<'a> {
    pub entry: Value,
    /// Take the keys of an entry that is already there in place of `entry`.
    pub keeps_keys: bool,
    pub converts_any_single: bool,
    /// Whether the runtime does. `None` if that is not known.
    pub reads_drop_ins: Option<bool>,
    /// The list's owner takes our entry out again.
    pub is_list_restored: bool,
    pub bin_dir: &'a Path,
    pub is_in_bin_dir: &'a dyn Fn(&str) -> bool,
}

pub struct Plan {
    pub configs: Configs,
    /// The chain that has our entry in `configs`, or why the node is not protected.
    pub chain: anyhow::Result<Chain>,
    /// The runtime would not find our binary, so there is no use in writing it.
    pub is_bin_dir_wrong: bool,
}

pub fn install(before: &Configs, wanted: &Wanted<'_>) -> Plan {
    let mut configs = before.clone();
    give_back_files(&mut configs, |kind| may_convert(kind, wanted));
    let chain = Chain::find(&configs);
    if let Ok(chain) = &chain
        && let Some(missing) = chain.other_plugins().find(|kind| !(wanted.is_in_bin_dir)(kind))
    {
        let chain = Err(wrong_bin_dir(wanted.bin_dir, missing));
        return Plan { configs: uninstall(before), chain, is_bin_dir_wrong: true };
    }

    let in_use = chain.as_ref().ok().and_then(|chain| match chain.our_drop_in() {
        Some(path) => serde_json::from_str(configs.drop_ins.get(path)?).ok(),
        None => entry_in(chain.text(&configs).ok()?),
    });
    let found = in_use.or_else(|| any_entry(before)).filter(|_| wanted.keeps_keys);
    let entry = found.as_ref().unwrap_or(&wanted.entry);
    let added = chain.and_then(|chain| {
        match drop_in_for(&chain, wanted)? {
            Some(path) => add_drop_in(&mut configs, &chain, path, entry),
            None => add_entry(&mut configs, &chain, entry, wanted),
        }
        .with_context(|| left_alone(&chain.path))
    });
    clean_backups(&mut configs);
    edit_lists(&mut configs, |list, _| list.with_entry(entry).ok().filter(|_| list.has_entry()));
    let chain = added.and_then(|()| Chain::find(&configs));
    Plan { configs, chain, is_bin_dir_wrong: false }
}

pub fn uninstall(before: &Configs) -> Configs {
    let mut configs = before.clone();
    edit_lists(&mut configs, |list, is_inlined| {
        list.unwrap_single().filter(|_| is_inlined).or_else(|| Some(list.without_entry()))
    });
    give_back_files(&mut configs, |_| false);
    remove_drop_ins(&mut configs);
    clean_backups(&mut configs);
    configs
}

/// The files that may still have an entry of ours, with why it could not be taken out.
pub fn uncleaned(configs: &Configs) -> Vec<anyhow::Error> {
    let check = |path: &PathBuf| {
        let text = configs.text(path)?;
        if mentions_us(text) {
            Object::parse(text)?;
        }
        anyhow::Ok(())
    };
    let problem = |path| check(path).err().map(|error| error.context(left_alone(path)));
    configs.files.keys().filter_map(problem).collect()
}

/// The drop-in that should have the entry, if one should. Once there, it stays while it is read.
fn drop_in_for(chain: &Chain, wanted: &Wanted<'_>) -> anyhow::Result<Option<PathBuf>> {
    Ok(match (wanted.reads_drop_ins, chain.our_drop_in(), &chain.drop_in_dir) {
        (None, Some(path), _) => bail!(
            "our entry is in {}, which only containerd 2.1 and later read, and the runtime is not \
             known: pass --runtime, or let the agent get its Node",
            path.display()
        ),
        (Some(true), Some(path), Some(_)) => Some(path.clone()),
        (Some(true), None, Some(dir)) if wanted.is_list_restored => Some(dir.join(DROP_IN)),
        _ => None,
    })
}

fn add_drop_in(
    configs: &mut Configs,
    chain: &Chain,
    path: PathBuf,
    entry: &Value,
) -> anyhow::Result<()> {
    let list = chain.text(configs)?;
    loadable::check_version(list)?;
    configs.set(&chain.path, Conflist::parse(list)?.without_entry());
    let is_right =
        |text: &String| serde_json::from_str(text).is_ok_and(|found: Value| found == *entry);
    let text = configs.drop_ins.remove(&path).filter(is_right);
    remove_drop_ins(configs);
    configs.drop_ins.insert(path, text.unwrap_or_else(|| format!("{entry}\n")));
    Ok(())
}

fn remove_drop_ins(configs: &mut Configs) {
    configs.drop_ins.retain(|_, text| type_of(text).as_deref() != Some(PLUGIN_NAME));
}

/// Cilium would copy an entry from there into its own list, ahead of its plugin.
fn clean_backups(configs: &mut Configs) {
    for text in configs.backups.values_mut() {
        if let Ok(list) = Conflist::parse(text) {
            *text = list.without_entry();
        }
    }
}

fn add_entry(
    configs: &mut Configs,
    chain: &Chain,
    entry: &Value,
    wanted: &Wanted<'_>,
) -> anyhow::Result<()> {
    let mut list = chain.text(configs)?.to_owned();
    let mut path = chain.path.clone();
    if chain.is_single {
        (path, list) = convert(configs, chain, wanted)?;
    }
    loadable::check_version(&list)?;
    let mut text = Conflist::parse(&list)?.with_entry(entry)?;
    if let Some(span) = chain.inlined.clone() {
        text = splice(configs.text(&path)?, span, &text);
    }
    configs.files.remove(&chain.path);
    configs.set(&path, text);
    remove_drop_ins(configs);

    // With an entry after Multus as well, each pod would be held twice.
    if let Some(multus) = chain.multus.as_ref().filter(|multus| !multus.is_single) {
        let outer = Conflist::parse(configs.text(&multus.path)?)?.without_entry();
        configs.set(&multus.path, outer);
    }
    Ok(())
}

/// A single config as a list, and the file for that list.
fn convert(
    configs: &Configs,
    single: &Chain,
    wanted: &Wanted<'_>,
) -> anyhow::Result<(PathBuf, String)> {
    const REMEDY: &str = "have its owner write a .conflist";

    let (from, text) = (&single.path, single.text(configs)?);
    ensure!(
        single.multus.is_none() || single.inlined.is_some(),
        "it is a single config, and Multus would not find it under another name; {REMEDY}"
    );
    ensure!(
        single.types.iter().all(|kind| may_convert(kind, wanted)),
        "it is a single config of {}, whose owner may need it as it is; {REMEDY}, or set \
         cni.convertSingleConfig (--convert-single-config) to have it replaced by a list",
        single.types.concat()
    );
    if single.inlined.is_some() {
        return Ok((from.clone(), conflist::wrap(text, "delegates")?));
    }
    let to = from.with_extension(LIST_EXTENSION);
    ensure!(
        !configs.symlinks.contains(from),
        "it is a symlink to a single config, which cannot become a list; {REMEDY}"
    );
    if let Some(next) = configs.files.keys().nth(1).filter(|&next| *next < to) {
        bail!("as a list it would sort after {}; {REMEDY}", next.display());
    }
    ensure!(
        !configs.files.contains_key(&to),
        "as a list it would overwrite {}; remove one of the two",
        to.display()
    );
    let name = from.file_name().unwrap_or_default().to_string_lossy();
    Ok((to, conflist::wrap(text, &name)? + "\n"))
}

fn may_convert(kind: &str, wanted: &Wanted<'_>) -> bool {
    REFERENCE_PLUGINS.contains(&kind)
        || (wanted.converts_any_single && !multus::TYPES.contains(&kind))
}

/// Undoes each rename of a single config, unless its plugin `may_stay` in the list that we made.
fn give_back_files(configs: &mut Configs, may_stay: impl Fn(&str) -> bool) {
    let before = configs.clone();
    for (path, text) in before.readable().filter(|(path, _)| is_list(path)) {
        let Ok(list) = Conflist::parse(text) else { continue };
        let Some(name) = list.converted_from().filter(|_| !is_named_by_multus(&before, path))
        else {
            continue;
        };
        // Only the extension is taken from the file, so it cannot name another directory.
        let original = path.with_extension(if name.ends_with(".json") { "json" } else { "conf" });
        if before.files.contains_key(&original) {
            // The owner has written its config again, so ours is out of date.
            configs.files.remove(path);
        } else if !list.types().first().is_some_and(|kind| may_stay(kind))
            && let Some(single) = list.unwrap_single()
        {
            configs.files.remove(path);
            configs.set(&original, single);
        }
    }
}

fn is_named_by_multus(configs: &Configs, path: &Path) -> bool {
    configs.readable().any(|(_, text)| match multus::delegate(text) {
        Some(Ok(Delegate::Named(network))) => {
            multus::file_named(&network, &configs.dir).is_ok_and(|named| named == path)
        }
        _ => false,
    })
}

/// Replaces each list for which `edit` gives a text. It is told whether the list is inlined.
fn edit_lists(configs: &mut Configs, edit: impl Fn(&Conflist<'_>, bool) -> Option<String>) {
    let edited = |text: &str, is_inlined| edit(&Conflist::parse(text).ok()?, is_inlined);
    for text in configs.files.values_mut().flatten() {
        // From the last, so that an edit does not move the spans that are still to come.
        for span in multus::inlined(text).into_iter().rev() {
            if let Some(list) = edited(&text[span.clone()], true) {
                *text = splice(text, span, &list);
            }
        }
        if let Some(list) = edited(text, false) {
            *text = list;
        }
    }
}

fn entry_in(list: &str) -> Option<Value> {
    Conflist::parse(list).ok()?.entry()
}

fn any_entry(configs: &Configs) -> Option<Value> {
    configs.readable().find_map(|(_, text)| {
        let inlined = multus::inlined(text).into_iter().map(|span| &text[span]);
        inlined.chain([text]).find_map(entry_in)
    })
}

fn wrong_bin_dir(bin_dir: &Path, missing: &str) -> anyhow::Error {
    anyhow!(
        "the chain's plugin {missing:?} is not in {}, so the runtime must be looking elsewhere \
         and would not find ours: set cni.binDir (--cni-bin-dir) to the directory that has it. \
         The usual ones are {USUAL_BIN_DIRS}. If the runtime searches several directories and \
         this is one of them, set cni.trustBinDir (--trust-bin-dir)",
        bin_dir.display()
    )
}

#[cfg(test)]
mod tests;
