// A board, drawn with Grafana's components. Its panel plugins are not published, so these three
// stand in for them.
import { ThemeContext, createTheme, getFieldDisplayValues, getValueFormats } from '@grafana/data';
import { BigValue, GlobalStyles, PanelChrome, Table, TimeSeries } from '@grafana/ui';
import { createRoot } from 'react-dom/client';
import 'uplot/dist/uPlot.min.css';
import { Context, transformers } from './frames.js';
import { checkPickers } from './pickers.js';

const settings = new URLSearchParams(location.search);
const theme = createTheme({ colors: { mode: settings.get('theme') ?? 'dark' } });
const [COLUMN, ROW, GAP] = [66, 38, 8];

window.checkPickers = checkPickers;
window.known = {
  units: getValueFormats().flatMap((group) => group.submenu.map(({ value }) => value)),
  transformations: transformers.map(({ id }) => id),
};

function drawMarks(config, marks) {
  config.addHook('draw', ({ ctx, bbox, valToPos }) => {
    ctx.save();
    ctx.setLineDash([4, 4]);
    for (const { time, annotation } of marks) {
      const x = valToPos(time, 'x', true);
      if (x < bbox.left) continue;
      ctx.strokeStyle = theme.visualization.getColorByName(annotation.iconColor);
      ctx.stroke(new Path2D(`M ${x} ${bbox.top} v ${bbox.height}`));
    }
    ctx.restore();
  });
}

function Body({ panel, frames, marks, range, ...size }) {
  const { options, fieldConfig } = panel;
  if (panel.type === 'stat') {
    const [{ display, field }] = getFieldDisplayValues({
      data: frames, reduceOptions: options.reduceOptions, fieldConfig, theme, replaceVariables: (t) => t,
    });
    const value = { ...display, title: field.displayName };
    return <BigValue {...size} {...options} value={value} theme={theme} count={1} />;
  }
  if (!frames.some((frame) => frame.length)) {
    const centred = { ...size, display: 'grid', placeItems: 'center', opacity: 0.6 };
    return <div style={centred}>{fieldConfig.defaults.noValue}</div>;
  }
  if (panel.type === 'table') return <Table {...size} data={frames[0]} columnMinWidth={60} />;
  return (
    <TimeSeries {...size} frames={frames} timeRange={range} timeZone="utc"
      legend={{ calcs: [], ...options.legend }}>
      {(config) => { drawMarks(config, marks); return null; }}
    </TimeSeries>
  );
}

function Board({ board, frames, marks, context }) {
  const rows = Math.max(...board.panels.map(({ gridPos }) => gridPos.y + gridPos.h));
  const shown = board.templating.list.filter(({ name, hide }) => !hide && name !== 'datasource');
  return (
    <div id="board" style={{ position: 'relative', height: 56 + rows * ROW }}>
      <div style={{ padding: 14, display: 'flex', gap: 32 }}>
        <b>{board.title}</b>
        {shown.map(({ name, label }) => <span key={name}>{label}: {context.interpolate(`\${${name}:text}`)}</span>)}
      </div>
      {board.panels.map((panel, index) => {
        const { x, y, w, h } = panel.gridPos;
        return (
          <div key={index} style={{ position: 'absolute', left: 12 + x * COLUMN, top: 52 + y * ROW }}>
            {panel.type === 'row' ? <h4 style={{ margin: 6 }}>{panel.title}</h4> : (
              <PanelChrome title={panel.title} width={w * COLUMN - GAP} height={h * ROW - GAP}
                padding={panel.type === 'table' ? 'none' : 'md'}>
                {(width, height) => (
                  <Body panel={panel} frames={frames[index]} marks={marks} range={context.range}
                    width={width} height={height} />
                )}
              </PanelChrome>
            )}
          </div>
        );
      })}
    </div>
  );
}

// Only a board's last panel may repeat, since those below it are not moved down.
function repeated(panel, variables) {
  if (!panel.repeat) return [panel];
  const { y, w, h } = panel.gridPos;
  return variables.offered(panel.repeat).map((value, n) => ({
    ...panel, title: value, scoped: { [panel.repeat]: value },
    gridPos: { x: (n % panel.maxPerRow) * w, y: y + Math.floor(n / panel.maxPerRow) * h, w, h },
  }));
}

async function draw(name) {
  const board = await (await fetch(`/${name}.json`)).json();
  const context = new Context(settings, board);
  await context.variables.choose(settings, context.range);
  board.panels = board.panels.flatMap((panel) => repeated(panel, context.variables));
  const frames = await Promise.all(board.panels.map((panel) => panel.targets && context.frames(panel, theme)));
  const marks = (await Promise.all((board.annotations?.list ?? []).map((a) => context.marks(a)))).flat();
  createRoot(document.getElementById('root')).render(
    <ThemeContext.Provider value={theme}>
      <GlobalStyles />
      <Board board={board} frames={frames} marks={marks} context={context} />
    </ThemeContext.Provider>,
  );
}

if (settings.has('board')) draw(settings.get('board'));
