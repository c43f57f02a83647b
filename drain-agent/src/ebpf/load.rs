//! Loads the programs over the maps that are already pinned, or over new ones.

use std::{
    fs::File,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use anyhow::{Context, bail};
use aya::{
    Ebpf,
    maps::{Map, MapData, RingBuf},
    programs::{
        CgroupAttachMode, CgroupSockAddr, ProgramType, SchedClassifier, SockOps, links::FdLink,
    },
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::EbpfLogger;
use drain_core::netns;
use drain_ebpf::{KERNEL_FIELDS, LAYOUT_VERSION, Layout, OBJECT, PINNED_MAPS};
use tracing::warn;

use super::{
    Filters, GateMaps, Maps, Pins, Shield, btf,
    filters::{EGRESS_PROGRAM, INGRESS_PROGRAM},
    kernel_offsets,
    link::PinnedLink,
    maps::jiffy,
    pins::{COUNT_LINK, COUNT_PROGRAM, SHIELD_PROGRAM},
    shield::REFUSALS_PROGRAM,
};
use crate::heap;

/// A link always lives beside other programs, and takes no flag to say so.
const MODE: CgroupAttachMode = CgroupAttachMode::Single;

pub struct Loaded {
    pub programs: Programs,
    pub events: RingBuf<MapData>,
    pub logger: EbpfLogger<&'static dyn log::Log>,
    /// Each is `None` on a kernel that cannot load it.
    pub shield: Option<Shield>,
    pub filters: Option<Filters>,
    pub filter_problem: Option<String>,
}

/// Programs that are not pinned stay attached for as long as this lives.
pub struct Programs(Ebpf);

impl Programs {
    pub fn maps(&self) -> anyhow::Result<Maps> {
        Maps::open(&|name| self.map(name))
    }

    pub fn gate_maps(&self) -> anyhow::Result<GateMaps> {
        GateMaps::open(&|name| self.map(name))
    }

    /// For sock_diag, which gives each socket's state with the socket.
    pub fn connections(&self) -> anyhow::Result<[OwnedFd; 2]> {
        let open = |name| anyhow::Ok(self.map(name)?.fd().as_fd().try_clone_to_owned()?);
        Ok([open("drain_connections")?, open("drain_http2")?])
    }

    fn map(&self, name: &str) -> anyhow::Result<MapData> {
        let Some(
            Map::Array(data) | Map::HashMap(data) | Map::LruHashMap(data) | Map::SkStorage(data),
        ) = self.0.map(name)
        else {
            bail!("the object has no such map")
        };
        Ok(MapData::from_fd(data.fd().as_fd().try_clone_to_owned()?)?)
    }
}

/// What the programs are loaded for.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// `None` on a host with no bpffs.
    pub pins: Option<&'a Pins>,
    pub max_flows: u32,
    pub gate_port: u16,
    /// Whether the kernel has `bpf_loop`.
    pub has_loop: bool,
}

/// No other thread may be running.
pub fn load(setup: Setup<'_>, cgroup: &Path) -> anyhow::Result<Loaded> {
    let Setup { pins, max_flows, has_loop, .. } = setup;
    let host_netns =
        netns::current_cookie().context("the kernel has no netns cookies: it takes Linux 5.15")?;
    let cgroup = File::open(cgroup).with_context(|| format!("cannot open {}", cgroup.display()))?;
    let cgroup_id = cgroup.metadata()?.ino();
    let first_tails = pins.and_then(Pins::first_tails);
    if let Some(pins) = pins {
        pins.prepare(cgroup_id, max_flows)
            .with_context(|| format!("cannot use {}", pins.dir().display()))?;
        pins.remove(SHIELD_PROGRAM)?;
    }

    let with_offsets =
        kernel_offsets().and_then(|offsets| load_counter(setup, host_netns, &offsets));
    let (ebpf, has_offsets) = match with_offsets {
        Ok(ebpf) => (ebpf, true),
        Err(error) => {
            warn!("the shield is off, and gates will take probes for traffic: {error:#}");
            (load_counter(setup, host_netns, &[])?, false)
        }
    };
    let mut programs = Programs(ebpf);
    let mut maps = programs.maps()?;
    maps.set_layout(Layout { version: LAYOUT_VERSION, cgroup_id })?;
    let ebpf = &mut programs.0;
    attach_counter(program(ebpf, COUNT_PROGRAM)?, pins, &cgroup)
        .context("cannot attach to the cgroup: another sock_ops program may be attached without the multi flag")?;

    // Only now has the earlier program stopped adding to them.
    first_tails.iter().try_for_each(|old| maps.migrate_tails(old))?;

    if let Err(error) = watch_gate_port(ebpf, &cgroup) {
        warn!("an app that wants the gate's port will get no Event: {error:#}");
    }
    let events =
        ebpf.take_map("drain_events").context("the object has no event ring")?.try_into()?;
    let logger = EbpfLogger::init(ebpf)?;
    let shield = has_offsets
        .then(|| load_shield(ebpf, pins))
        .and_then(|loaded| loaded.inspect_err(|error| warn!("the shield is off: {error:#}")).ok());
    let filters = load_filters(ebpf);
    let filter_problem = match &filters {
        Err(error) => Some(format!("the kernel refused the gate's filters: {error:#}")),
        Ok(_) => (!has_loop).then(|| "reading HTTP takes Linux 5.17".to_owned()),
    };
    filter_problem
        .iter()
        .for_each(|why| warn!("gates will sleep for each connection in use: {why}"));
    heap::release_free_memory();
    Ok(Loaded { programs, events, logger, shield, filters: filters.ok(), filter_problem })
}

pub fn has_loop() -> bool {
    is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_loop).unwrap_or(false)
}

fn load_counter(setup: Setup<'_>, host_netns: u64, offsets: &[u32]) -> anyhow::Result<Ebpf> {
    let Setup { pins, max_flows, gate_port, has_loop } = setup;
    let (per_sandbox, has_loop) = (max_flows / 4, u8::from(has_loop));
    let jiffy_ns = jiffy().as_nanos() as u64;
    let mut loader = btf::loader()?;
    loader
        .map_max_entries("drain_flows", max_flows)
        .override_global("FLOWS_PER_SANDBOX", &per_sandbox, true)
        .override_global("GATE_PORT", &gate_port, true)
        .override_global("HAS_LOOP", &has_loop, true)
        .override_global("JIFFY_NS", &jiffy_ns, true)
        .override_global("HOST_NETNS", &host_netns, true);
    for (field, offset) in KERNEL_FIELDS.iter().zip(offsets) {
        loader.override_global(field.global, offset, true);
    }
    if let Some(pins) = pins {
        for map in &PINNED_MAPS {
            loader.map_pin_path(map.name, pins.path_of(map));
        }
    }
    let mut ebpf = loader.load(OBJECT).context("cannot create the eBPF maps")?;
    program::<SockOps>(&mut ebpf, COUNT_PROGRAM)?.load().context(
        "the kernel refused the sock_ops program: it needs Linux 5.15 with CONFIG_CGROUP_BPF",
    )?;
    Ok(ebpf)
}

fn attach_counter(counter: &mut SockOps, pins: Option<&Pins>, cgroup: &File) -> anyhow::Result<()> {
    let Some(pins) = pins else { return Ok(counter.attach(cgroup, MODE).map(drop)?) };
    let program = counter.fd()?.as_fd();
    if PinnedLink::open(&pins.path(COUNT_LINK))
        .and_then(|link| link.replace_program(program))
        .is_err()
    {
        pins.remove(COUNT_LINK)?;
        let id = counter.attach(cgroup, MODE)?;
        FdLink::try_from(counter.take_link(id)?)?.pin(pins.path(COUNT_LINK))?;
    }
    pins.remove(COUNT_PROGRAM)?;
    Ok(counter.pin(pins.path(COUNT_PROGRAM))?)
}

/// These are never pinned: with no agent, nothing of ours has the port.
fn watch_gate_port(ebpf: &mut Ebpf, cgroup: &File) -> anyhow::Result<()> {
    for name in ["drain_bind4", "drain_bind6"] {
        let watcher: &mut CgroupSockAddr = program(ebpf, name)?;
        watcher.load()?;
        watcher.attach(cgroup, MODE)?;
    }
    Ok(())
}

fn load_shield(ebpf: &mut Ebpf, pins: Option<&Pins>) -> anyhow::Result<Shield> {
    let (shield, refusals) =
        (classifier(ebpf, SHIELD_PROGRAM)?, classifier(ebpf, REFUSALS_PROGRAM)?);
    if let Some(pins) = pins {
        program::<SchedClassifier>(ebpf, SHIELD_PROGRAM)?.pin(pins.path(SHIELD_PROGRAM))?;
    }
    Ok(Shield::new(shield, refusals, pins))
}

fn load_filters(ebpf: &mut Ebpf) -> anyhow::Result<Filters> {
    Ok(Filters::new(classifier(ebpf, INGRESS_PROGRAM)?, classifier(ebpf, EGRESS_PROGRAM)?)?)
}

/// Loads it, and gives a handle that another thread can own.
fn classifier(ebpf: &mut Ebpf, name: &'static str) -> anyhow::Result<SchedClassifier> {
    let loaded: &mut SchedClassifier = program(ebpf, name)?;
    loaded.load()?;
    Ok(SchedClassifier::from_program_info(loaded.info()?, name.into())?)
}

pub(super) fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .with_context(|| format!("the object has no program {name}"))?
        .try_into()?)
}
