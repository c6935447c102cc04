import './job.css';
import './panel.css';
import './card.css';
