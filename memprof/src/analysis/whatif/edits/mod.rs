//! Changes to the job's code, each as a change to the ops of a turn.

mod accumulation;
mod checkpointing;
mod dtype;
mod lifetimes;
mod optimizer;
mod scene;

pub(super) use self::checkpointing::layer_loop;
pub(super) use self::lifetimes::Outliving;
pub(super) use self::optimizer::foreach_frame;
pub(super) use self::scene::Scene;
use super::turn::Op;

#[derive(Clone, Debug)]
pub enum Edit {
    /// Frees some blocks at the end of the turn that made them.
    FreeEarly(Outliving),
    NoForeach,
    /// Divides the optimizer's state.
    ShrinkState {
        divisor: u64,
        spares_embeddings: bool,
    },
    /// Divides the batch by this, and accumulates the gradients.
    Accumulate(u64),
    Checkpoint,
    Bfloat16,
}

impl Edit {
    pub fn apply(&self, scene: Scene) -> Vec<Op> {
        match self {
            Self::FreeEarly(blocks) => lifetimes::free_early(scene, blocks),
            Self::NoForeach => optimizer::without_foreach(scene),
            &Self::ShrinkState { divisor, spares_embeddings } => {
                optimizer::shrink_state(scene, divisor, spares_embeddings)
            }
            Self::Accumulate(divisor) => accumulation::accumulate(scene, *divisor),
            Self::Checkpoint => checkpointing::checkpoint(scene),
            Self::Bfloat16 => dtype::narrow(scene),
        }
    }
}
