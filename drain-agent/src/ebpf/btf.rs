//! Finds the offsets of struct members in the kernel's BTF.
//!
//! aya keeps members private, and a parser that builds every type costs several times the
//! agent's memory. This walks the types once and keeps nothing.

use anyhow::Context;
use drain_ebpf::{KERNEL_FIELDS, KernelField};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const TYPE_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;

/// The byte offset of each of `KERNEL_FIELDS`.
pub fn kernel_offsets() -> anyhow::Result<Vec<u32>> {
    let btf = std::fs::read(VMLINUX).with_context(|| {
        format!("cannot read {VMLINUX}: it takes a kernel built with CONFIG_DEBUG_INFO_BTF")
    })?;
    let offset = |field: &KernelField| {
        find(&btf, field)
            .with_context(|| format!("{VMLINUX} has no {}.{}", field.structure, field.member))
    };
    KERNEL_FIELDS.iter().map(offset).collect()
}

fn find(btf: &[u8], field: &KernelField) -> Option<u32> {
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    if u16::from_ne_bytes(*btf.first_chunk()?) != MAGIC {
        return None;
    }
    let body = btf.get(word(btf, 4)? as usize..)?;
    let section = |at| body.get(word(btf, at)? as usize..)?.get(..word(btf, at + 4)? as usize);
    let (mut types, strings) = (section(8)?, section(16)?);
    let is_named = |entry: &[u8], name: &str| {
        let rest =
            word(entry, 0).and_then(|at| strings.get(at as usize..)?.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    };

    loop {
        let info = word(types, 4)?;
        let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
        let (entry, rest) = types.split_at_checked(TYPE_BYTES + trailer_bytes(kind, count)?)?;
        types = rest;
        if kind == STRUCT
            && is_named(entry, field.structure)
            && let Some(member) = entry[TYPE_BYTES..]
                .chunks(MEMBER_BYTES)
                .find(|member| is_named(member, field.member))
        {
            // The top byte is the width of a bit field, which a plain load would misread.
            let bits = word(member, 8)?;
            return (bits >> 24 == 0 && bits % 8 == 0).then_some(bits / 8);
        }
    }
}

/// What follows a type's header, by `BTF_KIND_*`.
fn trailer_bytes(kind: u32, count: usize) -> Option<usize> {
    match kind {
        2 | 7..=12 | 16 | 18 => Some(0),
        1 | 14 | 17 | 21 => Some(4),
        3 => Some(12),
        6 | 13 => Some(8 * count),
        4 | 5 | 15 | 19 => Some(12 * count),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn offset_in(btf: &[u8], structure: &'static str, member: &'static str) -> Option<u32> {
        find(btf, &KernelField { global: "", structure, member })
    }

    /// From the kernel's `btf.h`: a kind, the words that follow it, and those for each item.
    const KINDS: [(u32, u32, u32); 11] = [
        (1, 1, 0),
        (2, 0, 0),
        (3, 3, 0),
        (4, 0, 3),
        (5, 0, 3),
        (6, 0, 2),
        (13, 0, 2),
        (14, 1, 0),
        (15, 0, 3),
        (17, 1, 0),
        (19, 0, 3),
    ];

    fn btf_of(types: &[u32]) -> Vec<u8> {
        let strings = b"\0sock\0sk\0sk_flags\0bits\0";
        let length = size_of_val(types) as u32;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        header.iter().chain(types).flat_map(|word| word.to_ne_bytes()).chain(*strings).collect()
    }

    /// An int, then `struct sock { int sk; int sk_flags; int bits: 2; }`.
    fn sample() -> Vec<u8> {
        let int = [0, 1 << 24, 4, 32];
        let sock = [1, 1 << 31 | STRUCT << 24 | 3, 12];
        btf_of(&[&int[..], &sock, &[6, 1, 0], &[9, 1, 32], &[18, 1, 2 << 24 | 64]].concat())
    }

    #[test]
    fn finds_whole_names_and_refuses_bit_fields() {
        assert_eq!(offset_in(&sample(), "sock", "sk_flags"), Some(4));
        assert_eq!(offset_in(&sample(), "sock", "sk"), Some(0));
        assert_eq!(offset_in(&sample(), "soc", "sk"), None);
        assert_eq!(offset_in(&sample(), "sock", "bits"), None);
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn a_member_is_found_behind_any_types_and_a_cut_file_gives_nothing(
            before in prop::collection::vec((prop::sample::select(&KINDS), 0..4u32), 0..12),
            offset in 0..1000u32,
            cut: prop::sample::Index,
        ) {
            // Each word of the other types reads as the name `sock`, or as a struct of one member.
            let mut types = Vec::new();
            for ((kind, fixed, each), count) in before {
                let name = u32::from(kind != STRUCT);
                types.extend([name, kind << 24 | count, 0]);
                types.extend([1, STRUCT << 24 | 1].iter().cycle().take((fixed + each * count) as usize));
            }
            types.extend([1, STRUCT << 24 | 2, 0, 6, 1, 0, 9, 1, offset * 8]);
            let btf = btf_of(&types);
            prop_assert_eq!(offset_in(&btf, "sock", "sk_flags"), Some(offset));
            prop_assert_eq!(offset_in(&btf[..cut.index(btf.len())], "sock", "sk_flags"), None);
        }
    }
}
