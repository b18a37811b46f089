//! The running kernel's description of its own types.

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, Struct, Type};
use tracer_common::{ABSENT, Layout, Measure};

pub const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

pub struct Types(Btf);

impl Types {
    pub fn load() -> Result<Self> {
        // The file can be mapped only since 6.16.
        Btf::from_file_with_backend(VMLINUX, Backend::Mmap)
            .or_else(|_| Btf::from_file(VMLINUX))
            .map(Self)
            .with_context(|| format!("cannot read the kernel's BTF at {VMLINUX}"))
    }

    /// These types and those of a loaded module.
    pub fn with_module(&self, module: &str) -> Option<Self> {
        Btf::from_split_file(format!("/sys/kernel/btf/{module}"), &self.0)
            .ok()
            .map(Self)
    }

    pub fn layout(&self) -> Result<Layout> {
        let mut values = Vec::new();
        for &(measure, paths) in Layout::SOURCES {
            let value = paths.iter().find_map(|path| match measure {
                Measure::Size => Some(self.structs(path).next()?.size() as u32),
                Measure::Bits => self.bit_offset(path),
                Measure::Bytes | Measure::Optional => self.offset(path),
            });
            values.push(match (value, measure) {
                (None, Measure::Optional | Measure::Size) => ABSENT,
                _ => value.with_context(|| {
                    format!("this kernel has no field {}, which dnsdrop needs", paths[0])
                })?,
            });
        }
        Ok(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values)))
    }

    fn named(&self, name: &str) -> impl Iterator<Item = Type> + use<> {
        self.0
            .resolve_types_by_name(name)
            .unwrap_or_default()
            .into_iter()
    }

    fn structs(&self, name: &str) -> impl Iterator<Item = Struct> + use<> {
        self.named(name).filter_map(|found| match found {
            Type::Struct(found) => Some(found),
            _ => None,
        })
    }

    pub fn size(&self, name: &str) -> Option<usize> {
        self.structs(name).next().map(|found| found.size())
    }

    /// The offset in bytes of `struct.member.member`. A member may be `array[index]`, of words.
    pub fn offset(&self, path: &str) -> Option<u32> {
        self.bit_offset(path).map(|bits| bits / 8)
    }

    fn bit_offset(&self, path: &str) -> Option<u32> {
        let (name, members) = path.split_once('.')?;
        self.structs(name).find_map(|root| {
            let start = (0, Type::Struct(root));
            let end = members
                .split('.')
                .try_fold(start, |(offset, parent), member| {
                    let (member, index) = member
                        .strip_suffix(']')
                        .and_then(|rest| rest.split_once('['))
                        .unwrap_or((member, "0"));
                    let (within, found) = self.member(&parent, member)?;
                    Some((offset + within + index.parse::<u32>().ok()? * 64, found))
                });
            end.map(|(offset, _)| offset)
        })
    }

    /// Looks inside anonymous structs and unions too.
    fn member(&self, parent: &Type, wanted: &str) -> Option<(u32, Type)> {
        let (Type::Struct(parent) | Type::Union(parent)) = parent else {
            return None;
        };
        parent.members.iter().find_map(|member| {
            let name = self.0.resolve_name(member).unwrap_or_default();
            if !name.is_empty() && name != wanted {
                return None;
            }
            let found = self.0.chained_type_iter(member).find(|found| {
                !matches!(
                    found,
                    Type::Typedef(_) | Type::Const(_) | Type::Volatile(_) | Type::TypeTag(_)
                )
            })?;
            let (within, found) = if name.is_empty() {
                self.member(&found, wanted)?
            } else {
                (0, found)
            };
            Some((member.bit_offset() + within, found))
        })
    }

    /// The names and values of an enum; empty if there is none.
    pub fn enumerators(&self, name: &str) -> Vec<(String, u32)> {
        let members = self.named(name).flat_map(|found| match found {
            Type::Enum(found) => found.members,
            _ => Vec::new(),
        });
        members
            .filter_map(|member| Some((self.0.resolve_name(&member).ok()?, member.val())))
            .collect()
    }

    pub fn enumerator(&self, name: &str, member: &str) -> Option<u32> {
        self.enumerators(name)
            .into_iter()
            .find(|(found, _)| found == member)
            .map(|(_, value)| value)
    }

    /// How many arguments a tracepoint has.
    pub fn tracepoint_arguments(&self, tracepoint: &str) -> Option<usize> {
        let Type::Typedef(name) = self.named(&format!("btf_trace_{tracepoint}")).next()? else {
            return None;
        };
        self.0
            .chained_type_iter(&name)
            .find_map(|found| match found {
                // The first is the tracepoint's own data.
                Type::FuncProto(prototype) => Some(prototype.parameters.len() - 1),
                _ => None,
            })
    }
}
