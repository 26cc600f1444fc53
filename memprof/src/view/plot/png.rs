//! The plots as PNG.

use anyhow::{Context as _, Result};
use resvg::{tiny_skia, usvg};

/// Renders `svg` with a bundled font, so that the machine needs none.
pub fn rasterize(svg: &str, scale: f64) -> Result<Vec<u8>> {
    let font = usvg::FontdbResolver::new(|| {
        let mut fonts = usvg::fontdb::Database::new();
        fonts.load_font_data(dejavu::sans::regular().to_vec());
        fonts.set_sans_serif_family("DejaVu Sans");
        fonts
    });
    let resolvers = usvg::Resolvers { font: &font, ..usvg::Resolvers::default() };
    let tree = usvg::Tree::from_str(svg, &usvg::Options::default(), &resolvers)?;
    let [width, height] = [tree.size().width(), tree.size().height()]
        .map(|it| (f64::from(it) * scale).round() as u32);
    let mut pixels = tiny_skia::Pixmap::new(width, height)
        .context("the image has no area. Raise --size or --dpi")?;
    resvg::render(
        &tree,
        tiny_skia::Transform::from_scale(scale as f32, scale as f32),
        &mut pixels.as_mut(),
    );
    Ok(pixels.encode_png()?)
}
