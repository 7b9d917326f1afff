//! A whole plan: the best layouts, and what a reader should see beside them.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Estimate, Launch, Planner, Rejection, Space, Trainer};

/// What [`Planner::plan`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ranking {
    /// Layouts that would start, whether or not they fit.
    pub searched: u64,
    /// The fastest that fit, fastest first.
    pub layouts: Vec<Estimate>,
    /// If none fits, the one that needs the least memory.
    pub nearest_miss: Option<Estimate>,
    /// If the first is not [backed](Planner::is_backed) by published recipes, the fastest that is.
    pub backed: Option<Estimate>,
    /// How each of [`Trainer::ALL`] runs the first layout.
    pub launches: Vec<Launch>,
}

impl Planner {
    /// The `top` fastest layouts of `space`, with the flags that run the first.
    ///
    /// ```
    /// use shardwright_cost_model::{Architecture, Job, Model, Planner, Profile, Space};
    /// use shardwright_topology::Preset;
    ///
    /// let model = Model::new(Architecture::dense(32, 4096, 32, 11_008, 32_000))?;
    /// let cluster = Preset::named("h100-sxm")?.cluster();
    /// let planner = Planner::new(&model, &cluster, &Job::bf16(8, 4096, 64), &Profile::default())?;
    /// let plan = planner.plan(&Space::tuned(), 3)?;
    /// assert!(plan.layouts.len() == 3 && plan.layouts[0].fits());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If no layout would start, with the reason of one that came nearest.
    pub fn plan(&self, space: &Space, top: u32) -> Result<Ranking, Rejection> {
        // A huge `top` needs no more room than there are layouts.
        let room = if top > 1000 {
            self.search(space, &mut []).searched
        } else {
            u64::MAX
        };
        let mut layouts = vec![Estimate::default(); room.min(top.into()) as usize];
        let report = self.search(space, &mut layouts);
        if let Some(rejection) = report.rejection {
            return Err(rejection);
        }
        layouts.truncate(report.found);
        let first = layouts.first().map(|best| &best.layout);
        let backed = first.filter(|first| !self.is_backed(first)).and_then(|_| {
            let listed = layouts.iter().find(|other| self.is_backed(&other.layout));
            listed.copied().or_else(|| {
                self.best(&Space {
                    backed_only: true,
                    ..*space
                })
            })
        });
        let launch = |&trainer| Some(self.launch(trainer, first?, space));
        Ok(Ranking {
            searched: report.searched,
            nearest_miss: report.nearest_miss,
            backed,
            launches: Trainer::ALL.iter().filter_map(launch).collect(),
            layouts,
        })
    }
}
