//! The element types of safetensors.

use std::fmt;

#[cfg(feature = "cost-model")]
use shardwright_cost_model::Precision;
use shardwright_det_pipeline::DType;
use shardwright_reshard_math::ElementSize;

use crate::Error;

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal,)*) => {
        /// An element type. It displays as safetensors spells it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[non_exhaustive]
        pub enum Dtype {
            $(
                #[doc = concat!("`", $name, "`, of ", $bits, " bits.")]
                #[cfg_attr(feature = "serde", serde(rename = $name))]
                $variant,
            )*
        }

        impl Dtype {
            /// The name in a safetensors header.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The width of one element.
            pub const fn size(self) -> ElementSize {
                ElementSize::from_bits(match self { $(Self::$variant => $bits,)* })
            }
        }
    };
}

dtypes! {
    Bool "BOOL" 8,
    F4 "F4" 4,
    F6E2M3 "F6_E2M3" 6,
    F6E3M2 "F6_E3M2" 6,
    U8 "U8" 8,
    I8 "I8" 8,
    F8E5M2 "F8_E5M2" 8,
    F8E4M3 "F8_E4M3" 8,
    F8E8M0 "F8_E8M0" 8,
    F8E4M3Fnuz "F8_E4M3FNUZ" 8,
    F8E5M2Fnuz "F8_E5M2FNUZ" 8,
    I16 "I16" 16,
    U16 "U16" 16,
    F16 "F16" 16,
    Bf16 "BF16" 16,
    I32 "I32" 32,
    U32 "U32" 32,
    F32 "F32" 32,
    C64 "C64" 64,
    F64 "F64" 64,
    I64 "I64" 64,
    U64 "U64" 64,
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The types that both a file and a reduction have.
const REDUCIBLE: [(Dtype, DType); 12] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::Bf16, DType::Bf16),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
];

/// Fails for the types that can be stored but not summed, such as fp8 and booleans.
impl TryFrom<Dtype> for DType {
    type Error = Error;

    fn try_from(dtype: Dtype) -> Result<Self, Error> {
        let found = REDUCIBLE.iter().find(|pair| pair.0 == dtype);
        let refusal = || Error::options(format!("{dtype} cannot be reduced"));
        found.map(|pair| pair.1).ok_or_else(refusal)
    }
}

/// Every type of today's reductions converts. One that a later release adds might not.
impl TryFrom<DType> for Dtype {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<Self, Error> {
        let found = REDUCIBLE.iter().find(|pair| pair.1 == dtype);
        let refusal = || Error::options(format!("{dtype} cannot be stored"));
        found.map(|pair| pair.0).ok_or_else(refusal)
    }
}

/// The type of a job's weights. Under fp8 only the products are narrower.
#[cfg(feature = "cost-model")]
impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        Self::try_from(DType::from(precision)).expect("a 16-bit float")
    }
}
