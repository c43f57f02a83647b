//! What the verifier spends on each program differs widely between kernels.

use aya::{
    Ebpf,
    programs::{SchedClassifier, loaded_programs},
};
use drain_ebpf::SHIFTER;
use drain_tests::bpf::{self, Object};

use crate::with_gates;

/// The verifier gives up at a million instructions. The rest is left for kernels that are not tested.
const MOST_AT_START: u32 = 600_000;

/// The shifter is loaded while a pod's hook waits for it.
const MOST_IN_A_HOOK: u32 = 50_000;

#[test]
fn the_agents_programs_leave_room() {
    with_gates(&[], |_lab, agent| {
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

#[test]
fn the_shifter_loads_with_little_work() {
    for (name, program) in Ebpf::load(SHIFTER).unwrap().programs_mut() {
        let program: &mut SchedClassifier = program.try_into().unwrap();
        program.load().unwrap();
        let cost = program.info().unwrap().verified_instruction_count().unwrap();
        println!("{name}: {cost}");
        assert!(cost <= MOST_IN_A_HOOK, "{name}: {cost}");
    }
}
