//! Finds the chain of plugins that the runtime runs for a pod's main interface.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use drain_core::PLUGIN_NAME;

use super::{
    configs::{Configs, is_list},
    conflist::Conflist,
    json::{Object, Span},
    loadable,
    multus::{self, Delegate},
};

/// Chained plugins whose DEL takes away something that a pod's open connections need.
const CUT_THE_PATH: [&str; 5] = ["calico", "cilium-cni", "egress-cni", "firewall", "portmap"];

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub path: PathBuf,
    /// Set if the chain is inlined in Multus's file, and not all of `path`.
    pub inlined: Option<Span>,
    /// Whether it is one plugin's config, and not a list.
    pub is_single: bool,
    /// Each plugin's `type`, in the order of ADD.
    pub types: Vec<String>,
    /// Multus's file and the plugins in it, if Multus delegates to this chain.
    pub multus: Option<Box<Chain>>,
    /// Where libcni looks for more plugins to append to the runtime's own list.
    pub drop_in_dir: Option<PathBuf>,
    /// The files there in order, each with its plugin's `type`.
    pub drop_ins: Vec<(PathBuf, String)>,
}

impl Chain {
    pub fn find(configs: &Configs) -> anyhow::Result<Self> {
        let Some(first) = configs.files.keys().next() else {
            bail!(
                "{} has no CNI config yet: install the main CNI, or check cni.confDir \
                 (--cni-conf-dir)",
                configs.dir.display()
            );
        };
        let outer = Self::read(configs, first, None).with_context(|| left_alone(first))?;
        let Some(delegate) = multus::delegate(configs.text(first)?) else { return Ok(outer) };
        let inner = delegate.and_then(|delegate| match delegate {
            Delegate::Inline(span) => {
                Self::read(configs, first, Some(span)).context("in its first delegate")
            }
            Delegate::Named(network) => {
                let path = multus::file_named(&network, &configs.dir)?;
                Self::read(configs, &path, None)
                    .with_context(|| format!("Multus delegates to {}", path.display()))
            }
        });
        match inner {
            Ok(inner) => {
                let (drop_in_dir, drop_ins) = (None, outer.drop_ins.clone());
                Ok(Self { multus: Some(Box::new(outer)), drop_in_dir, drop_ins, ..inner })
            }
            // An entry after Multus itself gets its DEL in time too.
            Err(_) if !outer.is_single && names_a_network(configs.text(first)?) => Ok(outer),
            Err(problem) => Err(problem.context(left_alone(first))),
        }
    }

    /// The plugins that the runtime must find for this chain, other than ours.
    pub fn other_plugins(&self) -> impl Iterator<Item = &str> {
        let of_multus = self.multus.iter().flat_map(|multus| &multus.types);
        of_multus.chain(&self.types).map(String::as_str).filter(|&kind| kind != PLUGIN_NAME)
    }

    /// The plugins whose DEL cuts the pod's path before ours can hold. DEL runs a chain backwards.
    pub fn cutting_before_us(&self) -> Vec<String> {
        let after_multus = self.multus.iter().flat_map(|multus| &multus.types[1..]);
        let all =
            self.types.iter().chain(after_multus).chain(self.drop_ins.iter().map(|(_, kind)| kind));
        let earlier_dels = all.skip_while(|&kind| kind != PLUGIN_NAME);
        earlier_dels.filter(|kind| CUT_THE_PATH.contains(&kind.as_str())).cloned().collect()
    }

    pub fn our_drop_in(&self) -> Option<&PathBuf> {
        self.drop_ins.iter().rfind(|(_, kind)| kind == PLUGIN_NAME).map(|(path, _)| path)
    }

    /// The file that has our entry, or would get it.
    pub fn entry_path(&self) -> &PathBuf {
        self.our_drop_in().unwrap_or(&self.path)
    }

    pub fn text<'a>(&self, configs: &'a Configs) -> anyhow::Result<&'a str> {
        let file = configs.text(&self.path)?;
        Ok(self.inlined.clone().map_or(file, |span| &file[span]))
    }

    fn read(configs: &Configs, path: &Path, inlined: Option<Span>) -> anyhow::Result<Self> {
        let mut chain =
            Self { path: path.to_owned(), inlined, is_single: !is_list(path), ..Self::default() };
        let text = chain.text(configs)?;
        let own_type = Object::parse(text)?.plugin_key("type");
        if chain.inlined.is_some() {
            chain.is_single = own_type.is_some();
        }
        if chain.is_single {
            loadable::check_single(text)?;
            chain.types.extend(own_type);
        } else {
            loadable::check_list(text)?;
            chain.types = Conflist::parse(text)?.types();
            chain.drop_in_dir = loadable::drop_in_dir(text).map(|name| configs.dir.join(name));
            let is_in_dir =
                |(path, _): &(&PathBuf, _)| path.parent() == chain.drop_in_dir.as_deref();
            let typed = |(path, text): (&PathBuf, &String)| Some((path.clone(), type_of(text)?));
            chain.drop_ins = configs.drop_ins.iter().filter(is_in_dir).filter_map(typed).collect();
        }
        Ok(chain)
    }
}

/// Of a single plugin's config.
pub fn type_of(config: &str) -> Option<String> {
    Object::parse(config).ok()?.plugin_key("type")
}

pub fn left_alone(path: &Path) -> String {
    format!("{} is left alone", path.display())
}

fn names_a_network(config: &str) -> bool {
    matches!(multus::delegate(config), Some(Ok(Delegate::Named(name))) if !name.contains('/'))
}
