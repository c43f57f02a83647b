//! Attaches the shield to a pod's interface. An attach waits for an RCU grace period, so a
//! thread of its own does it, and nobody waits for that thread.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::mpsc,
};

use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType,
    links::FdLink,
    tc::{self, NlOptions, TcAttachOptions},
};
use drain_core::{
    netns::{self, Netns},
    protocol::Fault,
    record::Sandbox,
};

use super::{Pins, pins::SHIELD_PROGRAM};
use crate::metrics::METRICS;

const LINK_PREFIX: &str = "drain_shield_link_";

#[derive(Clone)]
pub struct Target {
    netns: PathBuf,
    netns_cookie: u64,
    ifname: String,
}

impl Target {
    pub fn of(sandbox: &Sandbox) -> Self {
        Self {
            netns: sandbox.netns.clone(),
            netns_cookie: sandbox.netns_cookie,
            ifname: sandbox.key.ifname.clone(),
        }
    }

    fn pin_name(&self) -> String {
        // bpffs allows no dot in a name.
        let ifname: String = self.ifname.bytes().map(|byte| format!("{byte:02x}")).collect();
        format!("{LINK_PREFIX}{}_{ifname}", self.netns_cookie)
    }
}

enum Job {
    Attach(Target),
    Detach(String),
}

/// What keeps tcx links attached, by name.
enum Links {
    Pinned(Pins),
    Owned(HashMap<String, FdLink>),
}

impl Links {
    fn has(&self, name: &str) -> bool {
        match self {
            Self::Pinned(pins) => pins.path(name).exists(),
            Self::Owned(links) => links.contains_key(name),
        }
    }

    fn keep(&mut self, name: String, link: FdLink) -> anyhow::Result<()> {
        match self {
            Self::Pinned(pins) => drop(link.pin(pins.path(&name))?),
            Self::Owned(links) => drop(links.insert(name, link)),
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) -> anyhow::Result<()> {
        match self {
            Self::Pinned(pins) => pins.remove(name)?,
            Self::Owned(links) => drop(links.remove(name)),
        }
        Ok(())
    }
}

pub struct Shield {
    jobs: mpsc::Sender<Job>,
    pins: Option<Pins>,
}

impl Shield {
    pub fn open(mut program: SchedClassifier, pins: Option<&Pins>) -> anyhow::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let shield = Self { jobs, pins: pins.cloned() };
        let mut links = pins.cloned().map_or_else(|| Links::Owned(HashMap::new()), Links::Pinned);
        std::thread::Builder::new().name("shield".to_owned()).spawn(move || {
            for job in queue {
                let result = match job {
                    Job::Attach(target) => attach(&mut program, &mut links, &target),
                    Job::Detach(name) => links.remove(&name),
                };
                if let Err(error) = result {
                    METRICS.fault(Fault::Shield, format_args!("a pod goes unshielded: {error:#}"));
                }
            }
        })?;
        Ok(shield)
    }

    pub fn attach(&self, target: Target) {
        let _ = self.jobs.send(Job::Attach(target));
    }

    /// A clsact filter has no pin. It goes with its interface, and is idle until then.
    pub fn detach(&self, target: &Target) {
        let _ = self.jobs.send(Job::Detach(target.pin_name()));
    }

    pub fn detach_all_but(&self, kept: impl Iterator<Item = Target>) {
        let kept: HashSet<_> = kept.map(|target| target.pin_name()).collect();
        for name in self
            .pins
            .iter()
            .flat_map(Pins::names)
            .filter(|name| name.starts_with(LINK_PREFIX) && !kept.contains(name))
        {
            let _ = self.jobs.send(Job::Detach(name));
        }
    }
}

fn attach(program: &mut SchedClassifier, links: &mut Links, target: &Target) -> anyhow::Result<()> {
    if links.has(&target.pin_name()) {
        return Ok(());
    }
    let netns = match Netns::reopen(&target.netns, target.netns_cookie) {
        Err(netns::Error::Gone) => return Ok(()),
        result => result?,
    };
    netns.enter(|| {
        let attached = attach_here(program, &target.ifname)
            .and_then(|link| link.map_or(Ok(()), |link| links.keep(target.pin_name(), link)));
        // The main plugin's DEL may have won the race for the interface.
        Ok(if nix::net::if_::if_nametoindex(target.ifname.as_str()).is_ok() {
            attached
        } else {
            Ok(())
        })
    })?
}

/// Gives the tcx link, or `None` for a clsact filter.
fn attach_here(program: &mut SchedClassifier, ifname: &str) -> anyhow::Result<Option<FdLink>> {
    let ingress = TcAttachType::Ingress;
    // First in line, because a program that accepts a packet hides it from those behind it.
    if let Ok(id) =
        program.attach_with_options(ifname, ingress, TcAttachOptions::TcxOrder(LinkOrder::first()))
    {
        return Ok(Some(program.take_link(id)?.try_into()?));
    }
    // tcx came with Linux 6.6. The qdisc, and an earlier agent's filter, may be there already.
    let _ = tc::qdisc_add_clsact(ifname);
    let _ = tc::qdisc_detach_program(ifname, ingress, SHIELD_PROGRAM);
    let id = program.attach_with_options(
        ifname,
        ingress,
        TcAttachOptions::Netlink(NlOptions::default()),
    )?;
    // Dropping the link would detach by interface index, in whatever netns the thread is in then.
    std::mem::forget(program.take_link(id)?);
    Ok(None)
}
