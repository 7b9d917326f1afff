//! Our element types and operations, as the two libraries number them.

use shardwright_det_pipeline::{DType, Op};

use super::Error;
use crate::abi::*;

/// For calling the bindings directly with a schedule's element type.
impl TryFrom<DType> for HcclDataType {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<Self, Error> {
        Ok(match dtype {
            DType::F64 => HCCL_DATA_TYPE_FP64,
            DType::F32 => HCCL_DATA_TYPE_FP32,
            DType::F16 => HCCL_DATA_TYPE_FP16,
            DType::Bf16 => HCCL_DATA_TYPE_BFP16,
            DType::I8 => HCCL_DATA_TYPE_INT8,
            DType::I16 => HCCL_DATA_TYPE_INT16,
            DType::I32 => HCCL_DATA_TYPE_INT32,
            DType::I64 => HCCL_DATA_TYPE_INT64,
            DType::U8 => HCCL_DATA_TYPE_UINT8,
            DType::U16 => HCCL_DATA_TYPE_UINT16,
            DType::U32 => HCCL_DATA_TYPE_UINT32,
            DType::U64 => HCCL_DATA_TYPE_UINT64,
            _ => return Err(Error::Invalid(format!("HCCL cannot move {dtype}"))),
        })
    }
}

/// HCCL's own reductions have no average, and only some types.
pub(super) fn hccl_op(dtype: DType, op: Op) -> Result<HcclReduceOp, Error> {
    match op {
        _ if dtype != DType::I64 && reducible_type(dtype).is_none() => None,
        Op::Sum => Some(HCCL_REDUCE_SUM),
        Op::Min => Some(HCCL_REDUCE_MIN),
        Op::Max => Some(HCCL_REDUCE_MAX),
        Op::Mean => None,
    }
    .ok_or_else(|| Error::Invalid(format!("HCCL has no {op} of {dtype}")))
}

/// The types of `aclrtReduceAsync`.
pub(super) fn reducible_type(dtype: DType) -> Option<aclDataType> {
    Some(match dtype {
        DType::F32 => ACL_FLOAT,
        DType::F16 => ACL_FLOAT16,
        DType::Bf16 => ACL_BF16,
        DType::I8 => ACL_INT8,
        DType::I16 => ACL_INT16,
        DType::I32 => ACL_INT32,
        _ => return None,
    })
}

pub(super) fn reduce_kind(op: Op) -> aclrtReduceKind {
    match op {
        Op::Sum | Op::Mean => ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM,
        Op::Min => ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN,
        Op::Max => ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX,
    }
}

#[test]
fn every_element_type_has_its_own_number_in_hccl() {
    let numbers: Vec<_> = DType::ALL
        .iter()
        .map(|&dtype| HcclDataType::try_from(dtype).unwrap())
        .collect();
    assert!((1..numbers.len()).all(|at| !numbers[..at].contains(&numbers[at])));
    assert_eq!(
        HcclDataType::try_from(DType::Bf16).unwrap(),
        HCCL_DATA_TYPE_BFP16
    );
}
