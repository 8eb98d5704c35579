// A board, drawn with Grafana's components. Its panel plugins are not published, so these three
// stand in for them.
import { ThemeContext, createTheme, getFieldDisplayValues, getValueFormats } from '@grafana/data';
import { BigValue, GlobalStyles, PanelChrome, Table, TimeSeries } from '@grafana/ui';
import { createRoot } from 'react-dom/client';
import 'uplot/dist/uPlot.min.css';
import { Context, transformers } from './frames.js';

const theme = createTheme({ colors: { mode: 'dark' } });
const settings = new URLSearchParams(location.search);
const context = new Context(settings);
const [COLUMN, ROW, GAP] = [66, 38, 8];

window.known = {
  units: getValueFormats().flatMap((group) => group.submenu.map(({ value }) => value)),
  transformations: transformers.map(({ id }) => id),
};

function Body({ panel, frames, ...size }) {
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
    <TimeSeries {...size} frames={frames} timeRange={context.range} timeZone="utc"
      legend={{ calcs: [], ...options.legend }} />
  );
}

function Board({ board, frames }) {
  const rows = Math.max(...board.panels.map(({ gridPos }) => gridPos.y + gridPos.h));
  const shown = board.templating.list.filter(({ name, hide }) => !hide && name !== 'datasource');
  return (
    <div id="board" style={{ position: 'relative', height: 56 + rows * ROW }}>
      <div style={{ padding: 14, display: 'flex', gap: 32 }}>
        <b>{board.title}</b>
        {shown.map(({ name, label }) => <span key={name}>{label}: {context.interpolate(`$${name}`)}</span>)}
      </div>
      {board.panels.map((panel, index) => {
        const { x, y, w, h } = panel.gridPos;
        return (
          <div key={panel.id} style={{ position: 'absolute', left: 12 + x * COLUMN, top: 52 + y * ROW }}>
            <PanelChrome title={panel.title} width={w * COLUMN - GAP} height={h * ROW - GAP}
              padding={panel.type === 'table' ? 'none' : 'md'}>
              {(width, height) => <Body panel={panel} frames={frames[index]} width={width} height={height} />}
            </PanelChrome>
          </div>
        );
      })}
    </div>
  );
}

async function draw(name) {
  const board = await (await fetch(`/${name}.json`)).json();
  const frames = await Promise.all(board.panels.map((panel) => context.frames(panel, theme)));
  createRoot(document.getElementById('root')).render(
    <ThemeContext.Provider value={theme}>
      <GlobalStyles />
      <Board board={board} frames={frames} />
    </ThemeContext.Provider>,
  );
}

if (settings.has('board')) draw(settings.get('board'));
