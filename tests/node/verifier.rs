//! What the verifier spends on each program differs widely between kernels.

use aya::{
    Ebpf, EbpfLoader,
    programs::{SchedClassifier, loaded_programs},
};
use drain_ebpf::{OBJECT, SHIFTER};
use drain_tests::{
    agent::Agent,
    bpf::{self, Object},
    isolated,
};

/// The verifier gives up at a million instructions, and its memory is charged to the agent. The rest
/// is left for kernels that are not tested.
const MOST_AT_START: u32 = 200_000;

/// The shifter is loaded while a pod's hook waits for it.
const MOST_IN_A_HOOK: u32 = 50_000;

#[test]
fn the_agents_programs_leave_room() {
    isolated(|| {
        let agent = Agent::start();
        let held = bpf::held_by(&agent);
        let programs = loaded_programs().flatten();
        let costs = Vec::from_iter(
            programs.filter(|it| held.contains(&Object::Program(it.id()))).map(|it| {
                (it.name_as_str().unwrap().to_owned(), it.verified_instruction_count().unwrap())
            }),
        );
        println!("{costs:?}");
        // The agent does without a program that is refused, and without the shield if the first try at
        // `drain_count` is.
        for wanted in
            ["drain_count", "drain_gate_in", "drain_gate_out", "drain_shield", "drain_refusals"]
        {
            assert!(costs.iter().any(|(name, _)| name == wanted), "no {wanted}: {}", agent.log());
        }
        assert!(costs.iter().all(|&(_, cost)| cost <= MOST_AT_START), "{costs:?}");
    });
}

/// With the parts that only an upgrade needs. It takes no agent, and so none of the kernel's modules.
#[test]
fn the_filters_leave_room_at_their_largest() {
    let mut ebpf = EbpfLoader::new()
        .override_global("HAS_LOOP", &1_u8, true)
        .override_global("HAS_HTTP2_V1", &1_u8, true)
        .load(OBJECT)
        .unwrap();
    assert_cheap(&mut ebpf, ["drain_gate_in", "drain_gate_out"], MOST_AT_START);
}

#[test]
fn the_shifter_loads_with_little_work() {
    let mut ebpf = Ebpf::load(SHIFTER).unwrap();
    assert_cheap(&mut ebpf, ["drain_shift_in", "drain_shift_out"], MOST_IN_A_HOOK);
}

fn assert_cheap(ebpf: &mut Ebpf, names: [&str; 2], most: u32) {
    for name in names {
        let program: &mut SchedClassifier = ebpf.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        let cost = program.info().unwrap().verified_instruction_count().unwrap();
        println!("{name}: {cost}");
        assert!(cost <= most, "{name}: {cost}");
    }
}
