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
    programs::{CgroupAttachMode, ProgramType, SchedClassifier, SockOps, links::FdLink},
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::EbpfLogger;
use drain_core::netns;
use drain_ebpf::{Allowance, HTTP2_V1, KERNEL_FIELDS, LAYOUT_VERSION, Layout, OBJECT, PINNED_MAPS};
use tracing::warn;

use super::{
    bind_watch::BindWatch,
    btf::kernel_offsets,
    filters::Filters,
    gate_maps::GateMaps,
    link::Link,
    maps::{Maps, jiffy},
    object::{loader, program},
    pins::{COUNT_LINK, COUNT_PROGRAM, Pins},
    shield::Shield,
    tc::slot::{self, Slot},
};
use crate::heap;

/// A link always lives beside other programs, and takes no flag to say so.
const MODE: CgroupAttachMode = CgroupAttachMode::Single;

pub struct Loaded {
    pub programs: Programs,
    pub events: RingBuf<MapData>,
    pub logger: EbpfLogger<&'static dyn log::Log>,
    pub attachable: Attachable,
    pub filter_problem: Option<String>,
}

/// The programs that are attached as pods need them. Each is `None` on a kernel that cannot load it.
pub struct Attachable {
    pub bind_watch: Option<BindWatch>,
    pub shield: Option<Shield>,
    pub filters: Option<Filters>,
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
    pub fn connections(&self) -> anyhow::Result<[OwnedFd; 3]> {
        let open = |name| anyhow::Ok(self.map(name)?.fd().as_fd().try_clone_to_owned()?);
        Ok([open("drain_connections")?, open("drain_http2")?, open("drain_http2_old")?])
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
    pub allowance: Allowance,
}

pub fn load(setup: Setup<'_>, root: &Path) -> anyhow::Result<Loaded> {
    let Setup { pins, max_flows, has_loop, .. } = setup;
    let host_netns =
        netns::current_cookie().context("the kernel has no netns cookies: it takes Linux 5.15")?;
    let cgroup = File::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let cgroup_id = cgroup.metadata()?.ino();
    let (first_tails, first_clients) =
        (pins.and_then(Pins::first_tails), pins.and_then(Pins::first_clients));
    if let Some(pins) = pins {
        pins.prepare(cgroup_id, max_flows)
            .with_context(|| format!("cannot use {}", pins.dir().display()))?;
        pins.remove(slot::SHIELD.name)?;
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
    maps.set_allowance(setup.allowance)?;
    attach_counter(program(&mut programs.0, COUNT_PROGRAM)?, pins, &cgroup)
        .context("cannot attach to the cgroup: another sock_ops program may be attached without the multi flag, as Calico's is under sidecarAccelerationEnabled")?;

    // Only now has the earlier program stopped adding to them.
    first_tails.iter().try_for_each(|old| maps.migrate_tails(old))?;
    if let Some(old) = first_clients {
        programs.gate_maps()?.migrate_clients(&old)?;
    }
    let ebpf = &mut programs.0;

    let bind_watch = BindWatch::load(ebpf, root)
        .inspect_err(|error| {
            warn!("an app that wants the gate's port will get no Event: {error:#}")
        })
        .ok();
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
    let attachable = Attachable { bind_watch, shield, filters: filters.ok() };
    Ok(Loaded { programs, events, logger, attachable, filter_problem })
}

pub fn has_loop() -> bool {
    is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_loop).unwrap_or(false)
}

fn load_counter(setup: Setup<'_>, host_netns: u64, offsets: &[u32]) -> anyhow::Result<Ebpf> {
    let Setup { pins, max_flows, gate_port, has_loop, .. } = setup;
    let (per_sandbox, has_loop) = (max_flows / 4, u8::from(has_loop));
    let jiffy_ns = jiffy().as_nanos() as u64;
    let http2_v1 = pins.map(|pins| pins.path_of(&HTTP2_V1)).filter(|path| path.exists());
    let has_http2_v1 = u8::from(http2_v1.is_some());
    let mut loader = loader();
    loader
        .map_max_entries("drain_flows", max_flows)
        .override_global("FLOWS_PER_SANDBOX", &per_sandbox, true)
        .override_global("GATE_PORT", &gate_port, true)
        .override_global("HAS_LOOP", &has_loop, true)
        .override_global("HAS_HTTP2_V1", &has_http2_v1, true)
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
    if let Some(path) = http2_v1 {
        loader.map_pin_path("drain_http2_old", path);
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
    if Link::open(&pins.path(COUNT_LINK)).and_then(|link| link.replace_program(program)).is_err() {
        pins.remove(COUNT_LINK)?;
        let id = counter.attach(cgroup, MODE)?;
        FdLink::try_from(counter.take_link(id)?)?.pin(pins.path(COUNT_LINK))?;
    }
    pins.remove(COUNT_PROGRAM)?;
    Ok(counter.pin(pins.path(COUNT_PROGRAM))?)
}

fn load_shield(ebpf: &mut Ebpf, pins: Option<&Pins>) -> anyhow::Result<Shield> {
    let (mut shield, refusals) =
        (classifier(ebpf, &slot::SHIELD)?, classifier(ebpf, &slot::REFUSALS)?);
    if let Some(pins) = pins {
        shield.pin(pins.path(slot::SHIELD.name))?;
    }
    Ok(Shield { shield, refusals })
}

fn load_filters(ebpf: &mut Ebpf) -> anyhow::Result<Filters> {
    let (ingress, egress) = (classifier(ebpf, &slot::GATE_IN)?, classifier(ebpf, &slot::GATE_OUT)?);
    Ok(Filters { ingress, egress })
}

/// Loads it, and gives a handle that another thread can own.
fn classifier(ebpf: &mut Ebpf, slot: &Slot) -> anyhow::Result<SchedClassifier> {
    let loaded: &mut SchedClassifier = program(ebpf, slot.name)?;
    loaded.load()?;
    Ok(SchedClassifier::from_program_info(loaded.info()?, slot.name.into())?)
}
